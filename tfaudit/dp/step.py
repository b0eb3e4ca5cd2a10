"""The private step. `fit`, custom loops and the trial engine all run this one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.dp import noise
from tfaudit.dp.devices import has_gpu
from tfaudit.dp.gradients.forms import Form, Keep
from tfaudit.dp.gradients.per_example import Loss, example_gradients

Tensors = list[tf.Tensor]
Fetch = Callable[[tf.Tensor], tuple[Any, tf.Tensor]]

_CHUNKS_AT_ONCE = 2  # Outside XLA, chunks overlap. That fills cores better than splitting each op.
_TOLERATED_DOUBT = 2.0**-12  # Of a squared norm.


class Mechanism(NamedTuple):
    """The numbers of a step. As tensors, so that changing one compiles nothing anew."""

    l2_norm_clip: tf.Tensor
    noise_multiplier: tf.Tensor
    batch_size: tf.Tensor

    @classmethod
    def of(cls, l2_norm_clip: float, noise_multiplier: float, batch_size: int) -> "Mechanism":
        return cls(*(tf.cast(n, tf.float32) for n in (l2_norm_clip, noise_multiplier, batch_size)))


class Batch(NamedTuple):
    """The examples at the positions from `begin` up to `end`.

    `fetch(positions)` returns those examples, and the share of the clip norm that each may use:
    at most 1, and 0 for one that does not count. `longest` is at least end - begin; stacked
    models share it, so that they run the same number of chunks.
    """

    fetch: Fetch
    begin: tf.Tensor
    end: tf.Tensor
    longest: tf.Tensor


@dataclasses.dataclass(frozen=True)
class PrivateStep:
    """Clips each example's gradient over all variables, sums, adds noise and divides.

    Attributes:
        loss: of a batch. Where that is a dict, it must give the model the entry "x".
        chunk_size: how many examples are in memory at once.
        xla: whether XLA will compile the step, which needs chunks of one size.
        stacked: whether the step will be vectorized over several models.
    """

    model: keras.Layer
    loss: Loss
    chunk_size: int
    xla: bool
    stacked: bool = False

    def __post_init__(self) -> None:
        # TF32 rounds the operands of a product to 10 bits, after their norms were taken.
        tf.config.experimental.enable_tensor_float_32_execution(False)

    def gradient(
        self,
        weights: Sequence[tf.Tensor],
        batch: Batch,
        mechanism: Mechanism,
        secret: tf.Tensor,
        step: tf.Tensor,
        leads: bool,
    ) -> Tensors:
        """The noisy mean gradient. Replicas' results add up to it: the one that `leads` adds the
        noise and the weight regularizers, and the others only their examples."""
        sizes = [math.prod(weight.shape) for weight in weights]
        deviation = mechanism.noise_multiplier * mechanism.l2_norm_clip
        draws = (
            noise.standard_normal(secret[0], step, sum(sizes)) if leads else tf.zeros(sum(sizes))
        )

        def add_chunk(chunk: tf.Tensor, totals: Tensors) -> tuple[tf.Tensor, Tensors]:
            done = chunk * self.chunk_size
            size = (
                self.chunk_size if self.xla else tf.minimum(self.chunk_size, batch.longest - done)
            )
            positions = batch.begin + done + tf.range(size)
            examples, shares = batch.fetch(tf.maximum(tf.minimum(positions, batch.end - 1), 0))
            keys = tf.bitcast(tf.stack(noise.random_words(secret[1], step, positions), 1), tf.int32)
            limits = tf.cast(shares, tf.float32) * mechanism.l2_norm_clip
            limits = tf.where(positions < batch.end, limits, 0.0)
            sums = self.clipped_sums(weights, examples, keys, limits)
            return chunk + 1, [a + b for a, b in zip(totals, sums, strict=True)]

        # Counted in ones: XLA can miscount a loop whose stride overshoots its end.
        chunks = (batch.longest + self.chunk_size - 1) // self.chunk_size
        noises = zip(tf.split(draws, sizes), weights, strict=True)
        _, totals = tf.while_loop(
            lambda chunk, _: chunk < chunks,
            add_chunk,
            (0, [deviation * tf.reshape(part, weight.shape) for part, weight in noises]),
            parallel_iterations=_CHUNKS_AT_ONCE,
        )
        means = [
            tf.cast(total * (1 / mechanism.batch_size), weight.dtype)
            for total, weight in zip(totals, weights, strict=True)
        ]
        variables = self.model.trainable_variables
        return list(map(_with_penalty, means, variables, weights)) if leads else means

    def clipped_sums(
        self, weights: Sequence[tf.Tensor], examples: Any, keys: tf.Tensor, limits: tf.Tensor
    ) -> Tensors:
        """The sum of one chunk's gradients, each clipped to its limit.

        It is traced once, so `fit` checks and then trains with the very same graph.
        """
        rows = self.chunk_size if self.xla else None
        chunk = examples, keys, limits
        specs = tf.nest.map_structure(lambda p: tf.TensorSpec([rows, *p.shape[1:]], p.dtype), chunk)
        weights = list(weights)
        return self._traced.get_concrete_function(weights, *specs)(weights, *chunk)

    @functools.cached_property
    def _traced(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self._clipped_sums, autograph=False)

    def _clipped_sums(
        self, weights: Tensors, examples: Any, keys: tf.Tensor, limits: tf.Tensor
    ) -> Tensors:
        as_given = isinstance(examples, dict) and "lengths" not in examples
        inputs = examples["x"] if as_given and not (self.xla or self.stacked) else None
        forms = example_gradients(self.model, self.loss, weights, examples, keys, inputs)
        squares, doubt = map(sum, zip(*(form.squared_norms() for form in forms), strict=True))
        finite, doubtful = tf.math.is_finite(squares), doubt > _TOLERATED_DOUBT * squares

        def sums(forms: list[Form], squares: tf.Tensor, keep: Keep) -> Tensors:
            scales = limits / tf.maximum(tf.sqrt(squares), limits)
            scales = tf.where(finite & (limits > 0), scales, 0.0)
            totals = (
                form.weighted_sum(scales, keep, math.prod(weight.shape))
                for form, weight in zip(forms, weights, strict=True)
            )
            return [
                tf.reshape(tf.cast(total, tf.float32), weight.shape)
                for total, weight in zip(totals, weights, strict=True)
            ]

        def keep_finite(values: tf.Tensor) -> tf.Tensor:
            mask = tf.reshape(finite, [-1] + [1] * (values.shape.rank - 1))
            return tf.where(mask, values, tf.zeros((), values.dtype))

        def with_care() -> Tensors:
            # Only a doubtful example's own norm changes: no record may alter what others add.
            precise = [form.precise() for form in forms]
            closer = sum(form.squared_norms().at_most for form in precise)
            return sums(precise, tf.where(doubtful, closer, squares), keep_finite)

        if self.stacked or has_gpu():
            return sums(forms, squares, keep_finite)
        # Masks and float64 copy every tensor. Where a branch is cheap, pay only when it is needed.
        usual = tf.reduce_all(finite & ~doubtful)
        return tf.cond(usual, lambda: sums(forms, squares, tf.identity), with_care)


def _with_penalty(gradient: tf.Tensor, variable: keras.Variable, weight: tf.Tensor) -> tf.Tensor:
    """A weight regularizer sees no data, so it needs neither clipping nor noise."""
    if variable.regularizer is None:
        return gradient
    with tf.GradientTape() as tape:
        tape.watch(weight)
        penalty = variable.regularizer(weight)
    return gradient + tape.gradient(penalty, weight, unconnected_gradients="zero")
