"""Three ways to hold one variable's per-example gradients.

A rule builds a form for one example; vectorizing adds the leading batch axis that the methods
expect. The norm and the sum come from the same tensors, so even a wrong rule is clipped rightly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

_TINY = 1.2e-38  # Squares below this flush to zero in float32.
_GRAM_ROUNDING = 2.0**-20
_FLOPS_PER_STORED_NUMBER = 32

Keep = Callable[[tf.Tensor], tf.Tensor]
"""Zeroes the examples that must add nothing: a weight of 0 would not remove their NaNs."""


def _squares(values: tf.Tensor, axis: int | list[int] = -1) -> tf.Tensor:
    return tf.reduce_sum(tf.square(values), axis)


class Explicit(NamedTuple):
    """The gradient itself, flattened: [size]."""

    gradient: tf.Tensor

    def explicit(self, size: int) -> tf.Tensor:
        return self.gradient

    def cheapest(self, size: int) -> "Form":
        return self

    def squared_norms(self) -> tf.Tensor:
        return tf.einsum("bi,bi->b", self.gradient, self.gradient)

    def weighted_sum(self, weights: tf.Tensor, keep: Keep, size: int) -> tf.Tensor:
        return weights[None] @ keep(self.gradient)


class OuterProducts(NamedTuple):
    """A matrix's gradient as inputsᵀ · gradients: [positions, rows] and [positions, columns]."""

    inputs: tf.Tensor
    gradients: tf.Tensor

    def explicit(self, size: int) -> tf.Tensor:
        return tf.reshape(tf.matmul(self.inputs, self.gradients, transpose_a=True), [-1, size])

    def cheapest(self, size: int) -> "Form":
        positions, rows = self.inputs.shape[1:]
        gram_flops = positions**2 * (rows + self.gradients.shape[2])
        if positions == 1 or gram_flops < _FLOPS_PER_STORED_NUMBER * size:
            return self
        return Explicit(self.explicit(size))

    def squared_norms(self) -> tf.Tensor:
        floors = [_TINY * math.prod(part.shape[1:]) for part in self]
        if self.inputs.shape[1] == 1:
            left, right = (_squares(part, [1, 2]) for part in self)
            return (left + floors[0]) * (right + floors[1])
        grams = [tf.matmul(part, part, transpose_b=True) for part in self]
        left, right = map(tf.linalg.diag_part, grams)  # Each position's own squares.
        # Positions can cancel, and then rounding could hide a long gradient. Allow for it.
        apart = tf.reduce_sum(left * right, 1)
        lost = _TINY * (tf.reduce_sum(left + right, 1) + sum(floors))
        total = tf.reduce_sum(grams[0] * grams[1], [1, 2])
        return tf.abs(total) + _GRAM_ROUNDING * apart + lost * math.prod(self.inputs.shape[1:])

    def weighted_sum(self, weights: tf.Tensor, keep: Keep, size: int) -> tf.Tensor:
        inputs, gradients = (tf.reshape(keep(part), [-1, part.shape[2]]) for part in self)
        weights = tf.reshape(tf.tile(weights[:, None], [1, self.inputs.shape[1]]), [-1])
        if gradients.shape[1] < inputs.shape[1]:
            # XLA's CPU products are slow on a transposed operand, so transpose the narrow one.
            # Adding a zero that it cannot see stops it from folding the transposes back.
            return tf.transpose((tf.transpose(gradients) * weights) @ inputs + 0 * weights[0])
        return tf.matmul(inputs, gradients * weights[:, None], transpose_a=True)


class Lookups(NamedTuple):
    """A table's gradient as the rows that were read: [positions] and [positions, columns]."""

    rows: tf.Tensor
    gradients: tf.Tensor

    def explicit(self, size: int) -> tf.Tensor:
        return tf.reshape(self._add_up(self.rows, size // self.gradients.shape[2]), [-1, size])

    def cheapest(self, size: int) -> "Form":
        positions = self.rows.shape[1]
        if size < positions**2:
            return Explicit(self.explicit(size))
        # Move the gradients of a repeated row to its first position, so that squares add up.
        same = self.rows[:, :, None] == self.rows[:, None, :]
        first = tf.reduce_min(tf.where(same, tf.range(positions), positions), 2)
        merged = tf.reshape(self._add_up(first, positions), [-1, *self.gradients.shape[1:]])
        return Lookups(self.rows, merged)

    def squared_norms(self) -> tf.Tensor:
        return _squares(self.gradients, [1, 2])

    def weighted_sum(self, weights: tf.Tensor, keep: Keep, size: int) -> tf.Tensor:
        scaled = keep(self.gradients) * weights[:, None, None]
        return tf.math.unsorted_segment_sum(scaled, self.rows, size // self.gradients.shape[2])

    def _add_up(self, places: tf.Tensor, count: int) -> tf.Tensor:
        """Adds each example's gradients into `count` places of its own."""
        examples = tf.shape(places)[0]
        # An index out of range must not reach into the next example's places.
        own = tf.clip_by_value(places, 0, count - 1) + count * tf.range(examples)[:, None]
        return tf.math.unsorted_segment_sum(self.gradients, own, examples * count)


Form = Explicit | OuterProducts | Lookups
