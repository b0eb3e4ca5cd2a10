"""GroupNormalization, written so that it stays fast with a gradient for each example.

Keras reduces over three axes of five. Here every large sum is over one axis, and the per-example
gradients of the scale and the offset fall out of the backward pass.
"""

import math
from typing import Any

import keras
import tensorflow as tf


def applies(layer: Any) -> bool:
    usual = type(layer) is keras.layers.GroupNormalization and layer.axis == -1
    return usual and layer.scale and layer.center and layer.compute_dtype == "float32"


def normalize(layer: Any, inputs: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """`scale` and `offset` have a row for each example: [examples, 1, channels]."""
    positions, channels = math.prod(inputs.shape[1:-1]), inputs.shape[-1]
    groups = channels if layer.groups == -1 else layer.groups

    def per_channel(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values, 1, keepdims=True)

    def group_mean(sums: tf.Tensor) -> tf.Tensor:
        grouped = tf.reshape(sums, [-1, groups, channels // groups])
        means = tf.reduce_mean(grouped, 2, keepdims=True) / positions
        return tf.reshape(tf.tile(means, [1, 1, channels // groups]), [-1, 1, channels])

    @tf.custom_gradient
    def forward(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> Any:
        centred = x - group_mean(per_channel(x))
        inverse = tf.math.rsqrt(group_mean(per_channel(centred * centred)) + layer.epsilon)

        def backward(upstream: tf.Tensor) -> Any:
            for_offset, for_scale = per_channel(upstream), per_channel(upstream * centred) * inverse
            through_variance = centred * (group_mean(for_scale * scale) * inverse**2)
            through_mean = group_mean(for_offset * scale) * inverse
            return (
                upstream * (scale * inverse) - (through_variance + through_mean),
                for_scale,
                for_offset,
            )

        return centred * (inverse * scale) + offset, backward

    flat = tf.reshape(inputs, [-1, positions, channels])
    return tf.reshape(forward(flat, scale, offset), [-1, *inputs.shape[1:]])
