"""Three ways to hold one variable's per-example gradients.

A rule builds a form for one example; vectorizing adds the leading batch axis that the methods
expect. The norm and the sum come from the same tensors, so even a wrong rule is clipped rightly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_TINY = 1.2e-38  # Squares below this flush to zero in float32.
_STRONG_CANCELLING = 16
_FLOPS_PER_STORED_NUMBER = 32

Keep = Callable[[tf.Tensor], tf.Tensor]
"""Zeroes the examples that must add nothing: a weight of 0 would not remove their NaNs."""


class SquaredNorms(NamedTuple):
    """For each example: a bound that rounding cannot break, and how much of it is only there
    because positions cancel. `precise` forms need almost none of that."""

    at_most: tf.Tensor
    doubt: tf.Tensor | float = 0.0


def _squares(values: tf.Tensor, axis: int | list[int] = -1) -> tf.Tensor:
    return tf.reduce_sum(tf.square(values), axis)


class Explicit(NamedTuple):
    """The gradient itself, flattened: [size]."""

    gradient: tf.Tensor

    def explicit(self, size: int) -> tf.Tensor:
        return self.gradient

    def cheapest(self, size: int) -> "Form":
        return self

    def precise(self) -> "Form":
        return self

    def squared_norms(self) -> SquaredNorms:
        return SquaredNorms(tf.einsum("bi,bi->b", self.gradient, self.gradient))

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

    def precise(self) -> "Form":
        if self.inputs.shape[1] == 1:
            return self
        return OuterProducts(*(tf.cast(part, tf.float64) for part in self))

    def squared_norms(self) -> SquaredNorms:
        floors = [_TINY * math.prod(part.shape[1:]) for part in self]
        if self.inputs.shape[1] == 1:
            left, right = (_squares(part, [1, 2]) for part in self)
            return SquaredNorms((left + floors[0]) * (right + floors[1]))
        grams = [tf.matmul(part, part, transpose_b=True) for part in self]
        left, right = map(tf.linalg.diag_part, grams)  # Each position's own squares.
        total = tf.reduce_sum(tf.reduce_sum(grams[0] * grams[1], 2), 1)
        lost = _TINY * (tf.reduce_sum(left + right, 1) + sum(floors))
        found = tf.abs(total) + lost * math.prod(self.inputs.shape[1:])
        at_most = self._with_rounding(found, grams, [tf.sqrt(left), tf.sqrt(right)])
        cancels = _STRONG_CANCELLING * total < tf.reduce_sum(left * right, 1)
        doubt = tf.where(cancels, at_most - found, tf.zeros_like(found))
        return SquaredNorms(tf.cast(at_most, tf.float32), tf.cast(doubt, tf.float32))

    def _with_rounding(
        self, found: tf.Tensor, grams: list[tf.Tensor], lengths: list[tf.Tensor]
    ) -> tf.Tensor:
        """Adds the most that rounding can have hidden, or can add to the weighted sum.

        In any order, a sum of n products errs by at most γ(n) = n·u / (1 − n·u) times the sum of
        their sizes, for the unit roundoff u. So each Gram entry errs by at most γ(its width)
        times two positions' lengths, and that error is multiplied by the other matrix's entry.
        """
        positions, unit = self.inputs.shape[1], np.finfo(found.dtype.as_numpy_dtype).eps / 2

        def gamma(terms: int) -> float:
            return float(terms * unit / max(1 - terms * unit, unit))

        def weighted_size(gram: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.reduce_sum(tf.abs(gram) * length[:, None], 2) * length, 1)

        # The first also covers adding up the products, along one axis and then the other.
        errors = gamma(self.inputs.shape[2] + 2 * positions), gamma(self.gradients.shape[2])
        aligned = tf.reduce_sum(lengths[0] * lengths[1], 1)  # The norm if nothing cancelled.
        hidden = (
            errors[0] * weighted_size(grams[1], lengths[0])
            + errors[1] * weighted_size(grams[0], lengths[1])
            + errors[0] * errors[1] * aligned**2
        )
        slack = (1 + sum(errors)) ** 2  # The lengths, and these sums, are rounded too.
        return (tf.sqrt(found + slack * hidden) + slack * gamma(positions + 1) * aligned) ** 2

    def weighted_sum(self, weights: tf.Tensor, keep: Keep, size: int) -> tf.Tensor:
        inputs, gradients = (tf.reshape(keep(part), [-1, part.shape[2]]) for part in self)
        weights = tf.cast(weights, inputs.dtype)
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

    def precise(self) -> "Form":
        return self

    def squared_norms(self) -> SquaredNorms:
        return SquaredNorms(_squares(self.gradients, [1, 2]))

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
