"""What plain Keras takes, `fit` takes, and trains the same way."""

import csv

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from oracles import assert_close, clipped_sum_by_loop, flat, linear, private

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)).astype("float32"), RNG.normal(size=(12, 1)).astype("float32")
WORDS = RNG.choice(["a", "b", "é"], size=(12, 1))
FRAME = pd.get_dummies(pd.DataFrame({"age": X[:, 0], "ward": WORDS[:, 0]}))
slices = tf.data.Dataset.from_tensor_slices


def net(*front, shape=(4,), dtype="float32"):
    return keras.Sequential(
        [keras.Input(shape, dtype=dtype), *front, layers.Flatten(), layers.Dense(1)]
    )


def lookup():
    return net(
        layers.StringLookup(vocabulary=["a", "é"]),
        layers.Embedding(3, 2),
        shape=(1,),
        dtype="string",
    )


def text():
    words = layers.TextVectorization(vocabulary=["a", "b"])
    return net(
        words, layers.Embedding(4, 2), layers.GlobalAveragePooling1D(), shape=(1,), dtype="string"
    )


IMAGES = RNG.normal(size=(12, 6, 6)).astype("float32")
SERIES = RNG.normal(size=(14, 4)).astype("float32")
WINDOWS = np.stack([SERIES[at : at + 3] for at in range(12)])
# A model, what fit is given, and the same records as arrays.
INPUTS = {
    "strings": (lookup, lambda: (WORDS, Y), WORDS),
    "a data set of strings": (lookup, lambda: [slices((WORDS, Y)).batch(5)], WORDS),
    "text": (text, lambda: (pd.Series(["a b b", "b"] * 6), Y), np.array([["a b b"], ["b"]] * 6)),
    "get_dummies": (net, lambda: (FRAME, pd.Series(Y[:, 0])), FRAME.to_numpy("float32")),
    "lists": (net, lambda: (X.tolist(), Y[:, 0].tolist()), X),
    "no channel axis": (
        lambda: net(layers.Conv2D(2, 3), shape=(6, 6, 1)),
        lambda: [slices((IMAGES, Y)).batch(6)],
        IMAGES[..., None],
    ),
    "time series": (
        lambda: net(shape=(3, 4)),
        lambda: [keras.utils.timeseries_dataset_from_array(SERIES, Y, 3)],
        WINDOWS,
    ),
    "an operation that XLA lacks": (
        lambda: net(layers.Resizing(4, 4, "bicubic"), shape=(6, 6, 1)),
        lambda: (IMAGES[..., None], Y),
        IMAGES[..., None],
    ),
    "two halves": (net, lambda: [slices((X[:5], Y[:5])).concatenate(slices((X[5:], Y[5:])))], X),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
def test_inputs_give_the_update_of_a_plain_loop(name):
    build, given, x = INPUTS[name]
    model = build()
    start, expected = (
        flat(model),
        clipped_sum_by_loop(model, keras.losses.mean_squared_error, x, Y, 1.0),
    )
    private(model).fit(*given(), batch_size=12, verbose=0)
    assert_close((start - flat(model)) * 12, expected)


def root_mean_square(y, outputs):
    return keras.ops.sqrt(keras.ops.mean((y - outputs) ** 2))


def binary_crossentropy_masked(y, outputs):
    return keras.ops.where(y < 0, 0.0, keras.ops.binary_crossentropy(y, outputs, from_logits=True))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [root_mean_square, binary_crossentropy_masked])
def test_losses_of_ones_own_are_not_taken_for_faults(loss):
    model, y = net(), np.sign(Y)
    model.set_weights([np.zeros((4, 1)), np.full(1, 0.5)])  # The made-up labels pull both ways.
    start, expected = flat(model), clipped_sum_by_loop(model, loss, X, y, 1.0)
    private(model, loss).fit(X, y, batch_size=12, verbose=0)
    assert_close((start - flat(model)) * 12, expected)


@pytest.mark.slow
def test_padded_batch_trains_each_record_at_its_own_length():
    model = net(
        layers.Embedding(9, 3), layers.GlobalAveragePooling1D(), shape=(None,), dtype="int32"
    )
    rows = [RNG.integers(1, 9, size=1 + at % 5).astype("int32") for at in range(12)]
    start, loss = flat(model), keras.losses.mean_squared_error
    expected = sum(
        clipped_sum_by_loop(model, loss, row[None], y[None], 1.0)
        for row, y in zip(rows, Y, strict=True)
    )
    specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([1])
    records = tf.data.Dataset.from_generator(
        lambda: zip(rows, Y, strict=True), output_signature=specs
    )
    private(model).fit(records.padded_batch(4).prefetch(1), batch_size=12, verbose=0)
    assert_close((start - flat(model)) * 12, expected)


def test_a_frozen_spectral_normalization_trains_and_stays_as_it_is():
    model = net(layers.SpectralNormalization(layers.Dense(3)))
    model.layers[0].trainable = False
    before, start = model.layers[0].get_weights(), flat(model)
    private(model).fit(X, Y, verbose=0)
    np.testing.assert_equal(model.layers[0].get_weights(), before)
    assert np.abs(flat(model) - start).max() > 0.01


def test_export_gives_the_plain_model(tmp_path):
    wrapped = private(net())
    wrapped.fit(X, Y, verbose=0)
    wrapped.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(X), wrapped(X), atol=1e-6)


def test_no_epochs_change_nothing_even_with_a_moving_average():
    wrapped = private(net(), optimizer=keras.optimizers.SGD(use_ema=True))
    before = flat(wrapped)
    wrapped.fit(X, Y, epochs=0, verbose=0)
    np.testing.assert_array_equal(flat(wrapped), before)


def test_csv_logger_keeps_validation_that_starts_late(tmp_path):
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    options = {"validation_data": (X, Y), "validation_freq": 2, "callbacks": [logger]}
    history = private(net(), noise=1.0).fit(X, Y, epochs=2, verbose=0, **options).history
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [row["val_loss"] for row in rows] == ["NA", str(history["val_loss"][0])]


@pytest.mark.slow
def test_optimizer_options_reach_the_inner_optimizer():
    ours, plain = net(), net()
    plain.set_weights(start := [weights + 1 for weights in ours.get_weights()])
    ours.set_weights(start)
    wrapped = private(ours, clip=1e6, optimizer=keras.optimizers.AdamW(0.1))
    plain.compile(keras.optimizers.AdamW(0.1), "mse")
    for model in (wrapped, plain):
        model.optimizer.weight_decay = 0.5
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
        model.fit(X, Y, batch_size=12, epochs=3, verbose=0)
    np.testing.assert_allclose(flat(ours), flat(plain), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[[0.1], [0.9]], [[0.8, 0.2], [0.3, 0.7]]])
def test_soft_labels_take_class_weights_as_in_keras(labels):
    y = np.array(labels * 6)
    ours, plain = linear(4, y.shape[1]), linear(4, y.shape[1])
    plain.compile(keras.optimizers.SGD(1.0), "mse")
    for model in (private(ours, clip=1e6), plain):
        model.fit(X, y, batch_size=12, class_weight={0: 1.0, 1: 7.0}, verbose=0)
    assert_close(flat(ours), flat(plain))


@pytest.mark.slow
def test_class_weight_survives_clipping():
    y = (np.arange(4000) % 20 == 0).astype(int)
    x = RNG.normal(size=(4000, 4)) + y[:, None] * 0.7
    recalls = []
    for weights in (None, {0: 1.0, 1: 19.0}):
        model = keras.Sequential(
            [keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_initializer="zeros")]
        )
        wrapped = private(model, "binary_crossentropy", noise=1.0, seed=0)
        wrapped.fit(x, y, batch_size=400, epochs=10, class_weight=weights, verbose=0)
        recalls.append(np.mean(model(x[y == 1]) > 0.5))
    assert recalls[0] < 0.1 < 0.6 < recalls[1]
