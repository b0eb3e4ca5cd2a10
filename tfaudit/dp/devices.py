"""Choices that depend on the hardware: whether to use XLA, and how large a chunk is."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.dp.gradients import graphs
from tfaudit.dp.gradients.rules import rule_for
from tfaudit.dp.gradients.scope import ExampleScope
from tfaudit.dp.layers import unique_layers
from tfaudit.dp.validation import trace_problems
from tfaudit.internals import nodes_of
from tfaudit.mechanism.config import DPConfig

XLA_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
"""How XLA says that it lacks an operation."""

_MEMORY_FLOATS = 2**27
_CACHE_FLOATS = 2**21
_LEAST_USEFUL_CHUNK = 40  # Below this, starting a CPU's operations costs more than cache misses.
_SLOW_IN_CPU_XLA = ("Conv", "DepthwiseConv", "MaxPool", "AvgPool")
_NOT_IN_XLA = ("LookupTable", "PyFunc", "EagerPyFunc")
_VIEWS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "ReadVariableOp")


class Survey(NamedTuple):
    """What one traced forward pass tells about a model's needs.

    Attributes:
        stacks: whether the step can be vectorized over several models.
        repeatable: whether one key gives the same random draws, traced or not.
    """

    floats_per_example: int
    prefers_xla: bool
    stacks: bool
    is_random: bool
    repeatable: bool
    problems: list[str]

    def chunk_size(self, config: DPConfig) -> int:
        """The batch in the fewest equal parts that fit a CPU's cache, or a GPU's memory."""
        room = max(_MEMORY_FLOATS // self.floats_per_example, 1)
        if not has_gpu():
            room = min(room, max(_CACHE_FLOATS // self.floats_per_example, _LEAST_USEFUL_CHUNK))
        usual = config.sampler.usual_limit(config)
        return math.ceil(usual / math.ceil(usual / room))


def survey(model: keras.Layer, forward: Callable[[Any], Any], one_example: Any) -> Survey:
    scopes = []

    def traced(batch: Any) -> tf.Tensor:
        scopes.append(ExampleScope(model, tf.zeros(2, tf.int32), weights))
        return scopes[-1].run(forward, batch)

    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), one_example)
    weights = [tf.convert_to_tensor(variable.value) for variable in model.trainable_variables]
    graph = tf.function(traced, autograph=False).get_concrete_function(specs).graph
    nodes, layers = nodes_of(graph), unique_layers(model)
    tensors = [t for op in graph.get_operations() if op.type not in _VIEWS for t in op.outputs]
    varies, flows = graphs.has_varying_shapes(graph), graphs.has_control_flow(nodes)

    # Where the loss takes a gradient itself, or shapes vary, no rule applies.
    general = varies or any("gradient" in node.name for node in nodes)
    never_explicit = {
        id(getattr(layer, rule.weight))
        for layer in layers
        if (rule := rule_for(layer)) and not hasattr(layer, "kernel_size") and not general
    }
    floats = sum(t.shape.num_elements() or 0 for t in tensors if t.op.type != "Placeholder")
    floats += sum(math.prod(spec.shape) for spec in tf.nest.flatten(specs))
    floats += sum(
        math.prod(v.shape) for v in model.trainable_variables if id(v) not in never_explicit
    )
    # On a CPU, XLA speeds up everything but convolutions and pooling, which it slows severalfold.
    slow = not has_gpu() and any(node.op.startswith(_SLOW_IN_CPU_XLA) for node in nodes)
    compiles = (
        all(layer.supports_jit for layer in layers)
        and not any(node.op.startswith(_NOT_IN_XLA) for node in nodes)
        and not any(tensor.dtype == tf.string for tensor in tensors if tensor.op.type != "Const")
        and not varies
    )
    unkeyed = any(node.op.startswith(("Random", "Truncated", "Multinomial")) for node in nodes)
    keyed = scopes[-1].draws > 0
    return Survey(
        floats,
        prefers_xla=compiles and not slow,
        stacks=not (flows or varies or keyed or unkeyed),
        is_random=keyed or unkeyed,
        repeatable=not (unkeyed or (keyed and flows) or any("PyFunc" in n.op for n in nodes)),
        problems=list(trace_problems(model, scopes[-1], graph, nodes)),
    )


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def describe(xla: bool) -> str:
    gpus = tf.config.get_visible_devices("GPU")
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name") if gpus else None
    return (f"GPU ({name})" if gpus else "CPU") + (" with XLA" if xla else "")
