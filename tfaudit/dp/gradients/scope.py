"""How a model is run on one example: with given weights, fresh seeds, and no lasting effect."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import custom_gradient

from tfaudit.dp.layers import is_seed, unique_layers

_TfFunction = type(tf.function(len))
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
        self._model, self._key, self._custom_gradients = model, key, 0
        self._graph = tf.compat.v1.get_default_graph()

    def run(self, loss: Callable[[Any], tf.Tensor], batch: Any) -> tf.Tensor:
        """The batch's whole loss: its mean, and all that layers added."""
        with self, contextlib.ExitStack() as changes:
            for owner, name, value in self._replacements():
                changes.enter_context(replaced(owner, name, value))
            changes.enter_context(_as_one_replica())
            total = tf.reduce_mean(tf.cast(loss(batch), tf.float32))
        return sum((tf.reduce_sum(tf.cast(added, tf.float32)) for added in self.losses), total)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if is_seed(variable):
            counts = tf.stack([tf.constant(self.draws, tf.int64), _loop_count(self._graph)])
            return tf.cast(tf.cast(self._key, tf.int64) + _ODD * counts, variable.dtype)
        if self._custom_gradients and variable.trainable:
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

    def _replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Other ways to compute the same, where the usual one would go around this scope."""
        call, decorate = _TfFunction.__call__, custom_gradient._graph_mode_decorator

        def inlined(function: Any, *args: Any, **kwargs: Any) -> Any:
            """A tf.function keeps the weights and seeds of its first trace."""
            body = function.python_function
            if str(getattr(body, "__module__", "")).split(".")[0] in ("keras", "tensorflow"):
                return call(function, *args, **kwargs)
            convert = tf.__internal__.autograph.tf_convert
            status = tf.__internal__.autograph.control_status_ctx()
            body = convert(body, type(status)(type(status.status).ENABLED))
            return (body if function._autograph else function.python_function)(*args, **kwargs)

        def with_custom_gradient(function: Any, args: Any, kwargs: Any) -> Any:
            if getattr(function, "__code__", None) is _RECOMPUTED:  # It only saves memory.
                return inspect.getclosurevars(function).nonlocals["f"](*args, **kwargs)
            self._custom_gradients += 1
            try:
                return decorate(function, args, kwargs)
            finally:
                self._custom_gradients -= 1

        yield _TfFunction, "__call__", inlined
        yield custom_gradient, "_graph_mode_decorator", with_custom_gradient
        yield tf.nn, "convolution", functools.partial(_plain_convolution, tf.nn.convolution)
        yield tf.nn, "bias_add", functools.partial(_plain_bias_add, tf.nn.bias_add)
        for layer in unique_layers(self._model):
            if getattr(layer, "use_cudnn", False):  # cuDNN hides a loop that cannot be vectorized.
                yield layer, "use_cudnn", False
            if type(layer) is keras.layers.SpectralNormalization and not layer.layer.trainable:
                yield layer, "call", functools.partial(_as_in_inference, layer.call)


_RECOMPUTED = next(
    (c for c in tf.recompute_grad.__code__.co_consts if getattr(c, "co_name", "") == "inner"), ()
)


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


def _loop_count(outermost: tf.Graph) -> tf.Tensor:
    """Tells apart the rounds of the loops that are being traced, such as an RNN's steps."""
    count, graph = tf.constant(0, tf.int64), tf.compat.v1.get_default_graph()
    while graph is not outermost and hasattr(graph, "outer_graph"):
        if type(graph).__name__ == "WhileBodyFuncGraph":
            count = count * 65_521 + tf.cast(graph.get_operations()[0].outputs[0], tf.int64)
        graph = graph.outer_graph
    return count


@contextlib.contextmanager
def _as_one_replica() -> Iterator[None]:
    """On several replicas, Keras and TensorFlow would divide the loss by their number."""
    graph = tf.compat.v1.get_default_graph()
    before, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = before


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute, past Keras's tracking."""
    plain = type if isinstance(owner, type) else object
    before = vars(owner).get(name, replaced)
    plain.__setattr__(owner, name, value)  # type: ignore[call-arg, arg-type]
    try:
        yield
    finally:
        if before is replaced:
            plain.__delattr__(owner, name)  # type: ignore[call-arg, arg-type]
        else:
            plain.__setattr__(owner, name, before)  # type: ignore[call-arg, arg-type]
