"""Fast clipping rules: one for each kind of layer whose weight is too large to differentiate
per example. Biases and the scales of normalization layers need none: their explicit
per-example gradient, which the general path gives, is already the cheapest form.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfaudit.dp.gradients.forms import Explicit, Form, Lookups, OuterProducts

_FEW_NUMBERS = 64

Describe = Callable[[Any, tf.Tensor, tf.Tensor], Form]


class Rule(NamedTuple):
    """The attribute that holds a layer's large weight, and how to describe its gradient."""

    weight: str
    describe: Describe


_RULES: dict[type, Rule] = {}


def clipping_rule(*layer_classes: type, weight: str) -> Callable[[Describe], Describe]:
    """Registers `rule(layer, inputs, output_gradient)` for the attribute `weight` of some layers.

    The rule sees a batch of one example, in float32. The gradient is taken before the layer's
    `activation`, if it has one. Subclasses inherit no rule, since they may compute anything.
    """

    def register(describe: Describe) -> Describe:
        _RULES.update(dict.fromkeys(layer_classes, Rule(weight, describe)))
        return describe

    return register


def rule_for(layer: keras.Layer) -> Rule | None:
    rule = _RULES.get(type(layer)) if layer.built and "call" not in vars(layer) else None
    # Under LoRA or quantization the attribute is a computed tensor, or frozen.
    weight = getattr(layer, rule.weight) if rule else None
    return rule if isinstance(weight, keras.Variable) and weight.trainable else None


def _matrix(values: tf.Tensor, columns: int) -> tf.Tensor:
    return tf.reshape(tf.cast(values, tf.float32), [-1, columns])


@clipping_rule(layers.Dense, weight="kernel")
def _dense(layer: Any, inputs: tf.Tensor, gradient: tf.Tensor) -> Form:
    rows, columns = layer.kernel.shape
    return OuterProducts(_matrix(inputs, rows), _matrix(gradient, columns))


@clipping_rule(layers.EinsumDense, weight="kernel")
def _einsum_dense(layer: Any, inputs: tf.Tensor, gradient: tf.Tensor) -> Form:
    """Also covers the four projections of MultiHeadAttention."""
    source, kernel, target = layer.equation.replace("->", ",").split(",")
    summed = "".join(axis for axis in kernel if axis not in target)
    made = "".join(axis for axis in kernel if axis not in source)
    positions = source.removesuffix(summed)
    if (kernel, source, target) == (summed + made, positions + summed, positions + made):
        rows = math.prod(layer.kernel.shape[: len(summed)])
        columns = math.prod(layer.kernel.shape[len(summed) :])
        return OuterProducts(_matrix(inputs, rows), _matrix(gradient, columns))
    kernel_value = tf.zeros(layer.kernel.shape)  # The layer is linear in it: any value will do.
    output = tf.einsum(layer.equation, inputs, kernel_value)
    return Explicit(tf.reshape(tf.gradients(output, kernel_value, gradient)[0], [-1]))


@clipping_rule(layers.Embedding, weight="embeddings")
def _embedding(layer: Any, inputs: tf.Tensor, gradient: tf.Tensor) -> Form:
    rows = tf.reshape(tf.cast(inputs, tf.int32), [-1])
    rows = tf.where(rows < 0, rows + layer.input_dim, rows)
    return Lookups(
        tf.clip_by_value(rows, 0, layer.input_dim - 1), _matrix(gradient, layer.output_dim)
    )


@clipping_rule(
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    weight="kernel",
)
def _convolution(layer: Any, inputs: tf.Tensor, gradient: tf.Tensor) -> Form:
    if layer.data_format == "channels_first":
        inputs, gradient = (keras.ops.moveaxis(part, 1, -1) for part in (inputs, gradient))
    channels, filters = inputs.shape[-1], gradient.shape[-1]
    patches = _patches(layer, inputs, gradient.shape[1:-1])
    window = math.prod(layer.kernel_size)
    groups = getattr(layer, "groups", channels)  # Depthwise: one group for each channel.
    if groups == 1:
        return OuterProducts(_matrix(patches, window * channels), _matrix(gradient, filters))
    patches = tf.reshape(patches, [-1, window, groups, channels // groups])
    gradient = tf.reshape(gradient, [-1, groups, filters // groups])
    return Explicit(tf.reshape(tf.einsum("pwgc,pgf->wcgf", patches, gradient), [-1]))


def _patches(layer: Any, inputs: tf.Tensor, output_shape: tuple[int, ...]) -> tf.Tensor:
    """The input under every window. One gather is far faster than `extract_patches`."""
    numbers = math.prod(layer.kernel_size) * inputs.shape[-1]
    if numbers <= _FEW_NUMBERS and layer.padding != "causal":  # A gather would copy them singly.
        identity = tf.reshape(tf.eye(numbers), [*layer.kernel_size, -1, numbers])
        return keras.ops.conv(
            inputs, identity, layer.strides, layer.padding, "channels_last", layer.dilation_rate
        )
    rank = len(output_shape)
    padding, index = [], np.zeros([1] * 2 * rank, np.int32)
    for axis, outputs in enumerate(output_shape):
        starts = np.arange(outputs) * layer.strides[axis]
        taps = np.arange(layer.kernel_size[axis]) * layer.dilation_rate[axis]
        length = inputs.shape[1 + axis]
        missing = max(starts[-1] + taps[-1] + 1 - length, 0)
        before = {"valid": 0, "same": missing // 2, "causal": taps[-1]}[layer.padding]
        after = max(missing - before, 0)
        padding.append([before, after])
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = len(starts), len(taps)
        index = index * (before + length + after) + np.add.outer(starts, taps).reshape(shape)
    padded = tf.pad(inputs, [[0, 0], *padding, [0, 0]])
    pixels = tf.reshape(padded, [inputs.shape[0], -1, inputs.shape[-1]])
    return tf.gather(pixels, index.ravel().astype(np.int32), axis=1)
