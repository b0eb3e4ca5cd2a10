"""The private step. `fit`, custom loops and the trial engine all run this one."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.dp import noise
from tfaudit.dp.devices import has_gpu
from tfaudit.dp.forms import Form, Keep
from tfaudit.dp.per_example import Loss, example_gradients, seed_states

_CHUNKS_AT_ONCE = 2  # Outside XLA, chunks overlap. That fills cores better than splitting each op.


class Mechanism(NamedTuple):
    """The numbers of a step. As tensors, so that changing one compiles nothing anew."""

    l2_norm_clip: Any
    noise_multiplier: Any
    batch_size: Any


class Batch(NamedTuple):
    """The examples at the positions from `begin` up to `end`.

    `fetch(positions)` returns those examples and whether each one counts. `longest` is at least
    end - begin; stacked models share it, so that they run the same number of chunks.
    """

    fetch: Callable[[tf.Tensor], tuple[Any, tf.Tensor]]
    begin: Any
    end: Any
    longest: Any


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
        replicas: int = 1,
    ) -> list[tf.Tensor]:
        """The noisy mean gradient. Replicas share a secret, and their results add up to it."""
        sizes = [math.prod(weight.shape) for weight in weights]
        deviation = mechanism.noise_multiplier * mechanism.l2_norm_clip / replicas
        draws = tf.split(noise.standard_normal(secret[0], step, sum(sizes)), sizes)

        def add_chunk(chunk: tf.Tensor, totals: list[tf.Tensor]) -> tuple[Any, ...]:
            done = chunk * self.chunk_size
            size = (
                self.chunk_size if self.xla else tf.minimum(self.chunk_size, batch.longest - done)
            )
            positions = batch.begin + done + tf.range(size)
            examples, counts = batch.fetch(tf.maximum(tf.minimum(positions, batch.end - 1), 0))
            seeds = self._layer_seeds(secret[1], step, positions)
            inputs = (
                None
                if self.xla or self.stacked or not isinstance(examples, dict)
                else examples["x"]
            )
            forms = example_gradients(self.model, self.loss, weights, examples, seeds, inputs)
            counts &= positions < batch.end
            sums = self._clipped_sums(forms, sizes, counts, mechanism.l2_norm_clip)
            return chunk + 1, [
                a + tf.reshape(b, a.shape) for a, b in zip(totals, sums, strict=True)
            ]

        # Counted in ones: XLA can miscount a loop whose stride overshoots its end.
        chunks = (batch.longest + self.chunk_size - 1) // self.chunk_size
        _, totals = tf.while_loop(
            lambda chunk, _: chunk < chunks,
            add_chunk,
            (0, [deviation * tf.reshape(d, w.shape) for d, w in zip(draws, weights, strict=True)]),
            parallel_iterations=_CHUNKS_AT_ONCE,
        )
        return [
            _with_penalty(
                tf.cast(total * (1 / mechanism.batch_size), weight.dtype),
                variable,
                weight,
                replicas,
            )
            for total, variable, weight in zip(
                totals, self.model.trainable_variables, weights, strict=True
            )
        ]

    def _layer_seeds(self, secret: tf.Tensor, step: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        layers = len(seed_states(self.model))
        if not layers:
            return tf.zeros_like(positions)[:, None, None] + tf.zeros([0, 2], tf.int32)
        words = noise.random_words(secret, step, positions[:, None] * layers + tf.range(layers))
        return tf.cast(
            tf.bitcast(tf.stack(words, axis=2), tf.int32), seed_states(self.model)[0].dtype
        )

    def _clipped_sums(
        self, forms: list[Form], sizes: list[int], counts: tf.Tensor, clip: tf.Tensor
    ) -> list[tf.Tensor]:
        norms = tf.sqrt(tf.add_n([form.squared_norms() for form in forms]))
        finite = tf.math.is_finite(norms)
        weights = tf.where(finite & counts, clip / tf.maximum(norms, clip), 0.0)

        def sums(keep: Keep) -> list[tf.Tensor]:
            return [
                f.weighted_sum(weights, keep, size) for f, size in zip(forms, sizes, strict=True)
            ]

        def keep_finite(values: tf.Tensor) -> tf.Tensor:
            return tf.where(tf.reshape(finite, [-1] + [1] * (values.shape.rank - 1)), values, 0.0)

        if self.stacked or has_gpu():
            return sums(keep_finite)
        # Masking copies every tensor. Where a branch is cheap, pay only when it is needed.
        return tf.cond(tf.reduce_all(finite), lambda: sums(tf.identity), lambda: sums(keep_finite))


def _with_penalty(
    gradient: tf.Tensor, variable: keras.Variable, weight: tf.Tensor, replicas: int
) -> tf.Tensor:
    """A weight regularizer sees no data, so it needs neither clipping nor noise."""
    if variable.regularizer is None:
        return gradient
    with tf.GradientTape() as tape:
        tape.watch(weight)
        penalty = variable.regularizer(weight) / replicas
    return gradient + tape.gradient(penalty, weight, unconnected_gradients="zero")
