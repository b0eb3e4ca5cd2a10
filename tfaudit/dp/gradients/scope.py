"""How a model is run on one example: with given weights, fresh seeds, and no lasting effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfaudit import internals
from tfaudit.dp.layers import is_seed, unique_layers

_ODD = np.array([0x1E3779B9, 0x3F4A7C15], np.int64)  # Far apart for successive counts.


class ExampleScope(keras.StatelessScope):
    """Keeps all updates from the variables, and derives every random layer's seed from one key.

    Attributes:
        written: the variables that the model tried to change.
        closed_over: those that it read inside a custom gradient, which cannot reach them here.
        draws: how many seeds it took.
    """

    def __init__(
        self, model: keras.Layer, key: tf.Tensor, weights: Sequence[tf.Tensor] | None = None
    ) -> None:
        """Without `weights`, the model's own trainable variables are read."""
        given = [] if weights is None else zip(model.trainable_variables, weights, strict=True)
        super().__init__(list(given), collect_losses=True)
        self.written: list[keras.Variable] = []
        self.closed_over: list[keras.Variable] = []
        self.draws = 0
        self._model, self._key, self._closes_over = model, key, False
        self._graph = tf.compat.v1.get_default_graph()

    def run(self, loss: Callable[[Any], tf.Tensor], batch: Any) -> tf.Tensor:
        """The batch's whole loss: its mean, and all that layers added."""
        closing_over = functools.partial(internals.replaced, self, "_closes_over", True)
        with self, contextlib.ExitStack() as changes:
            for owner, name, value in self._replacements():
                changes.enter_context(internals.replaced(owner, name, value))
            changes.enter_context(internals.inlining_functions())
            changes.enter_context(internals.around_custom_gradients(closing_over))
            changes.enter_context(internals.outside_strategy())
            total = tf.reduce_mean(tf.cast(loss(batch), tf.float32))
        return sum((tf.reduce_sum(tf.cast(added, tf.float32)) for added in self.losses), total)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if is_seed(variable):
            rounds = tf.constant(0, tf.int64)  # Tells apart a loop's steps, such as an RNN's.
            for counter in internals.loop_counters(self._graph):
                rounds = rounds * 65_521 + tf.cast(counter, tf.int64)
            counts = tf.stack([tf.constant(self.draws, tf.int64), rounds])
            return tf.cast(tf.cast(self._key, tf.int64) + _ODD * counts, variable.dtype)
        if self._closes_over and variable.trainable:
            self.closed_over.append(variable)
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if is_seed(update[0]):
            self.draws += 1
        else:
            self.written.append(update[0])

    @contextlib.contextmanager
    def reading(self, variable: keras.Variable, value: tf.Tensor) -> Iterator[None]:
        """For a while, the variable reads as this value."""
        before, self.state_mapping[id(variable)] = self.state_mapping[id(variable)], value
        try:
            yield
        finally:
            self.state_mapping[id(variable)] = before

    def _replacements(self) -> Iterator[tuple[object, str, object]]:
        """Other ways to compute the same, where the usual one fails for one example."""
        yield tf.nn, "convolution", functools.partial(_plain_convolution, tf.nn.convolution)
        yield tf.nn, "bias_add", functools.partial(_plain_bias_add, tf.nn.bias_add)
        for layer in unique_layers(self._model):
            if getattr(layer, "use_cudnn", False):  # cuDNN hides a loop that cannot be vectorized.
                yield layer, "use_cudnn", False
            if type(layer) is keras.layers.SpectralNormalization and not layer.layer.trainable:
                yield layer, "call", functools.partial(_as_in_inference, layer.call)


def _as_in_inference(call: Callable[..., Any], inputs: Any, training: bool = False) -> Any:
    return call(inputs, training=False)


def _plain_convolution(
    convolve: Any, inputs: Any, filters: Any, *args: Any, data_format: Any = None, **options: Any
) -> tf.Tensor:
    """Without oneDNN, a CPU has no gradient for groups, nor for channels that come first."""
    first = bool(data_format and data_format.startswith("NC"))
    inputs = keras.ops.moveaxis(inputs, 1, -1) if first else inputs
    groups = (inputs.shape[-1] or 1) // filters.shape[-2]
    pairs = [(inputs, filters)]
    if groups > 1:
        pairs = list(zip(tf.split(inputs, groups, -1), tf.split(filters, groups, -1), strict=True))
    outputs = tf.concat([convolve(*pair, *args, **options) for pair in pairs], -1)
    return keras.ops.moveaxis(outputs, -1, 1) if first else outputs


def _plain_bias_add(
    add: Any, value: Any, bias: Any, data_format: Any = None, name: Any = None
) -> tf.Tensor:
    """With channels first, TensorFlow can vectorize its gradient only for images."""
    if data_format and data_format.startswith("NC"):
        return keras.ops.moveaxis(add(keras.ops.moveaxis(value, 1, -1), bias), -1, 1)
    return add(value, bias, name=name)
