"""TF Privacy's DPModel, in its own environment: a compiled loop over data held in memory."""

import tensorflow as tf
import tensorflow_privacy
import workloads
from tensorflow_privacy.privacy.fast_gradient_clipping import layer_registry
from tensorflow_privacy.privacy.fast_gradient_clipping.registry_functions import (
    layer_normalization,
    multi_head_attention,
)


def make_run(model, batch, mode):
    plain, registry = workloads.keras_model(model), None
    if "fast" in mode:
        registry = layer_registry.make_default_layer_registry()
        registry.insert(
            tf.keras.layers.LayerNormalization, layer_normalization.layer_normalization_computation
        )
        registry.insert(
            tf.keras.layers.MultiHeadAttention,
            multi_head_attention.multi_head_attention_layer_computation,
        )
    private = tensorflow_privacy.DPModel(
        1.0,
        1.1,
        use_xla="xla" in mode,
        layer_registry=registry,
        inputs=plain.input,
        outputs=plain.output,
    )
    if registry and not private._enable_fast_peg_computation:
        raise ValueError("No fast clipping for these layers.")
    private.compile(
        tf.keras.optimizers.legacy.SGD(0.15), tf.keras.losses.SparseCategoricalCrossentropy(True)
    )
    x, y = map(tf.constant, workloads.data(model, 6000))

    @tf.function
    def train(steps):
        for _ in tf.range(steps):
            rows = tf.random.uniform([batch], 0, 6000, tf.int32)
            private.train_step((tf.gather(x, rows), tf.gather(y, rows)[:, None]))

    return lambda steps: train(tf.constant(steps))


if __name__ == "__main__":
    workloads.serve(make_run)
