"""Plain reference code that shares nothing with tfaudit."""

import keras
import numpy as np
import tensorflow as tf

import tfaudit


def flat(model):
    return np.concatenate([np.ravel(v.numpy()) for v in model.trainable_variables])


def clipped_sum_by_loop(model, loss, x, y, clip, weights=None):
    """One tape for each example."""
    total = 0
    for row in range(len(tf.nest.flatten(x)[0])):
        xs, ys = tf.nest.map_structure(
            lambda part, row=row: tf.constant(part[row : row + 1]), (x, y)
        )
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss(ys, model(xs, training=True)))
            value = value * (1 if weights is None else weights[row]) + sum(model.losses)
        parts = tape.gradient(
            value, [v.value for v in model.trainable_variables], unconnected_gradients="zero"
        )
        gradient = np.concatenate([np.ravel(tf.convert_to_tensor(part)) for part in parts])
        total = total + gradient.astype(float) * min(1, clip / max(np.linalg.norm(gradient), 1e-30))
    return total


def private(model, loss="mse", clip=1.0, noise=0.0, optimizer=None, seed=None, **compile_options):
    wrapped = tfaudit.make_private(model)
    dp = tfaudit.DPOptimizer(optimizer or keras.optimizers.SGD(1.0), clip, noise, seed)
    wrapped.compile(optimizer=dp, loss=loss, **compile_options)
    return wrapped


def clipped_sum_by_fit(model, loss, x, y, clip, fit_options=(), **compile_options):
    """One full-batch step without noise, read off the weights, which are then put back."""
    before, start, count = model.get_weights(), flat(model), len(tf.nest.flatten(x)[0])
    wrapped = private(model, loss, clip, **compile_options)
    wrapped.fit(x, y, batch_size=count, verbose=0, **dict(fit_options))
    moved = start - flat(model)
    model.set_weights(before)
    return moved * count


def clipped_sum_by_step(model, loss, x, y, clip, jit_compile=False):
    """The same through `private_step`, which takes any values."""
    before, start = model.get_weights(), flat(model)
    optimizer = tfaudit.DPOptimizer(keras.optimizers.SGD(1.0), clip, 0.0)

    def step():
        tfaudit.private_step(model, optimizer, lambda x, y: loss(y, model(x)), (x, y), batch_size=1)

    tf.function(step, jit_compile=jit_compile)()
    moved = start - flat(model)
    model.set_weights(before)
    return moved


def linear(features, outputs=1):
    """y = w·x, from w = 0."""
    dense = keras.layers.Dense(outputs, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((features,)), dense])


def minus_output(_, outputs):
    """With `linear`, each record's gradient is minus the record."""
    return -keras.ops.sum(outputs, axis=-1)


def assert_close(found, expected, tolerance=2e-4):
    assert np.linalg.norm(expected) > 0
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
