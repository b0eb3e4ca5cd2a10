"""Seeded random models."""

import keras
import numpy as np
from keras import layers


class Gate(layers.Layer):
    """Has no rule, and would mix examples if it saw a batch."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.gain + keras.ops.mean(x, axis=0, keepdims=True)


def random_architecture(seed, extra=()):
    """A model over images, sequences or tokens, with these layers in it, and inputs for it."""
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def window(*paddings):
        spacing = pick({}, {"strides": 2}, {"dilation_rate": 2})
        return {"kernel_size": pick(1, 2, 3), "padding": pick(*paddings), **spacing}

    def twice(layer):
        return lambda h: layer(keras.ops.tanh(layer(h)))

    image_blocks = [
        lambda h: layers.Conv2D(pick(4, 32), activation="tanh", **window("same", "valid"))(h),
        lambda h: layers.DepthwiseConv2D(pick(2, 3), padding="same", depth_multiplier=2)(h),
        lambda h: layers.Conv2D(4, 2, groups=2, padding="same")(h),
        lambda h: layers.GroupNormalization(2)(h),
        lambda h: layers.MaxPooling2D(padding="same")(h),
    ]
    sequence_blocks = [
        lambda h: layers.Conv1D(6, **window("same", "causal"))(h),
        lambda h: layers.DepthwiseConv1D(2, padding="same")(h),
        lambda h: h + layers.MultiHeadAttention(2, 3)(h, h),
        lambda h: layers.LayerNormalization()(h),
        lambda h: layers.Dense(pick(2, 24), "gelu")(h),
        lambda h: layers.EinsumDense("abc,bcd->abd", (h.shape[1], 4), bias_axes="d")(h),
        lambda h: twice(layers.Dense(h.shape[-1]))(h),
        lambda h: Gate()(h),
    ]
    kind = seed % 3
    x = [rng.normal(size=(5, 11, 10, 2)), rng.normal(size=(5, 7, 4)), rng.integers(6, size=(5, 7))][
        kind
    ]
    inputs = keras.Input(x.shape[1:], dtype="int32" if kind == 2 else "float32")
    h = layers.Embedding(pick(6, 50), 4)(inputs) if kind == 2 else inputs
    blocks = sequence_blocks if kind else image_blocks
    # Over the seeds, every block comes first once.
    for index in [(seed // 3 * 2 + kind) % len(blocks), *rng.permutation(len(blocks))[:3]]:
        h = blocks[index](h) if min(h.shape[1:-1]) >= 5 or index else h
    for layer in extra:
        h = layer(h)
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(h)))
    return model, x.astype(inputs.dtype), rng.normal(size=(5, 2)).astype("float32")
