"""Choices that depend on the hardware: whether to use XLA, and how large a chunk is."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.config import DPConfig
from tfaudit.dp.per_example import has_loops
from tfaudit.dp.rules import rule_for
from tfaudit.dp.sampling import usual_batch_limit
from tfaudit.dp.validation import walk

_MEMORY_FLOATS = 2**27
_CACHE_FLOATS = 2**21
_LEAST_USEFUL_CHUNK = 40  # Below this, starting a CPU's operations costs more than cache misses.
_SLOW_IN_CPU_XLA = ("Conv", "DepthwiseConv", "MaxPool", "AvgPool")
_VIEWS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "ReadVariableOp")


class Survey(NamedTuple):
    """What one traced forward pass tells about a model's needs."""

    floats_per_example: int
    prefers_xla: bool
    has_loops: bool

    def chunk_size(self, config: DPConfig) -> int:
        """The batch in the fewest equal parts that fit a CPU's cache, or a GPU's memory."""
        room = max(_MEMORY_FLOATS // self.floats_per_example, 1)
        if not has_gpu():
            room = min(room, max(_CACHE_FLOATS // self.floats_per_example, _LEAST_USEFUL_CHUNK))
        usual = usual_batch_limit(config)
        return math.ceil(usual / math.ceil(usual / room))


def survey(model: keras.Layer, forward: Callable[[Any], Any], one_example: Any) -> Survey:
    def stateless(batch: Any) -> Any:
        with keras.StatelessScope():
            return forward(batch)

    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), one_example)
    operations = (
        tf.function(stateless, autograph=False).get_concrete_function(specs).graph.get_operations()
    )
    floats = sum(
        tensor.shape.num_elements() or 0
        for operation in operations
        if operation.type not in _VIEWS
        for tensor in operation.outputs
    )
    layers = [layer for _, layer in walk(model)]
    never_explicit = {
        id(getattr(layer, rule.weight))
        for layer in layers
        if (rule := rule_for(layer)) and not hasattr(layer, "kernel_size")
    }
    floats += sum(
        math.prod(v.shape) for v in model.trainable_variables if id(v) not in never_explicit
    )
    # On a CPU, XLA speeds up everything but convolutions and pooling, which it slows severalfold.
    slow = not has_gpu() and any(op.type.startswith(_SLOW_IN_CPU_XLA) for op in operations)
    return Survey(
        floats, all(layer.supports_jit for layer in layers) and not slow, has_loops(operations)
    )


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def describe(xla: bool) -> str:
    gpus = tf.config.get_visible_devices("GPU")
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name") if gpus else None
    return (f"GPU ({name})" if gpus else "CPU") + (" with XLA" if xla else "")
