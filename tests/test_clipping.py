"""The private step against a loop over examples."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from architectures import random_architecture
from keras import layers
from oracles import (
    assert_close,
    clipped_sum_by_fit,
    clipped_sum_by_loop,
    clipped_sum_by_step,
    flat,
    linear,
    private,
)

import tfaudit
from tfaudit.dp.gradients import forms, per_example, trunk

pytestmark = pytest.mark.slow

MODES = {
    "eager": {"run_eagerly": True},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}
MSE = keras.losses.mean_squared_error


@pytest.mark.parametrize("seed", range(12))
def test_random_architectures_equal_a_loop_in_every_mode(seed):
    model, x, y = random_architecture(seed)
    clip = [0.3, 3.0, 1e4][seed // 3 % 3]
    expected = clipped_sum_by_loop(model, MSE, x, y, clip)
    for options in MODES.values():
        assert_close(clipped_sum_by_fit(model, MSE, x, y, clip, **options), expected)


class TiedEmbedding(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(9, 4)

    def call(self, tokens):
        return keras.ops.mean(self.table(tokens), 1) @ keras.ops.transpose(self.table.embeddings)


class FoldsTimeIntoBatch(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    def call(self, x):
        return keras.ops.reshape(self.dense(keras.ops.reshape(x, (-1, 4))), (-1, 18))


class AddsLoss(layers.Layer):
    def call(self, x):
        self.add_loss(5 * keras.ops.sum(x**2))
        return x


class Around(layers.Layer):
    """Calls a Dense layer in some other way."""

    def __init__(self, how):
        super().__init__()
        self.how, self.dense = how, layers.Dense(4, "tanh")

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.how(self, x)


def with_gradient_penalty(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = layer.dense(x)
    layer.add_loss(10 * (tf.norm(tape.gradient(output, x)) - 1) ** 2)
    return output


def in_a_branch(layer, x):
    return keras.ops.cond(keras.ops.sum(x) > 0, lambda: layer.dense(x), lambda: x)


def with_an_unused_dense():
    layer = Around(lambda layer, x: layer.dense(x))
    layer.spare = layers.Dense(3)
    return [layer]


def with_lora():
    dense = layers.Dense(3)
    dense.build((None, 6, 4))
    dense.enable_lora(2, b_initializer="random_normal")
    return [dense]


TOKENS = np.array([[1, 1, 1, 2, 0, 0], [3, 8, 3, 8, 3, 0], [5, 0, 0, 0, 0, 0], [4, 2, 4, 2, 7, 7]])
SEQUENCES = np.random.default_rng(0).normal(size=(4, 6, 4)).astype("float32")
AWKWARD = {
    "dense on sequences": (SEQUENCES, lambda: [layers.Dense(40), layers.LayerNormalization()]),
    "one dense four times": (SEQUENCES, lambda: 4 * [layers.Dense(4, "tanh")]),
    "repeated tokens": (TOKENS, lambda: [layers.Embedding(20, 3)]),
    "masked lstm": (TOKENS, lambda: [layers.Embedding(9, 3, mask_zero=True), layers.LSTM(3)]),
    "gru both ways": (SEQUENCES, lambda: [layers.Bidirectional(layers.GRU(2))]),
    "masked pooling": (
        TOKENS,
        lambda: [
            layers.Embedding(9, 3, mask_zero=True),
            layers.Dense(3),
            layers.GlobalAveragePooling1D(),
        ],
    ),
    "time distributed": (SEQUENCES, lambda: [layers.TimeDistributed(layers.Dense(2))]),
    "tied embedding": (TOKENS, lambda: [TiedEmbedding()]),
    "time folded into the batch": (SEQUENCES, lambda: [FoldsTimeIntoBatch()]),
    "activity regularizer": (SEQUENCES, lambda: [layers.Dense(2, activity_regularizer="l2")]),
    "add_loss": (SEQUENCES, lambda: [layers.Dense(2), AddsLoss()]),
    "lora": (SEQUENCES, with_lora),
    "gradient penalty": (SEQUENCES, lambda: [layers.Dense(4), Around(with_gradient_penalty)]),
    "tf.function": (SEQUENCES, lambda: [Around(tf.function(lambda layer, x: layer.dense(x)))]),
    "remat": (SEQUENCES, lambda: [Around(lambda layer, x: keras.remat(layer.dense)(x))]),
    "cond": (SEQUENCES, lambda: [layers.Dense(4), Around(in_a_branch)]),
    "an unused, unbuilt dense": (SEQUENCES, with_an_unused_dense),
    "grouped convolution": (SEQUENCES, lambda: [layers.Dense(4), layers.Conv1D(4, 2, groups=2)]),
    "channels first": (
        SEQUENCES,
        lambda: [layers.Dense(4), layers.Conv1D(4, 2, data_format="channels_first")],
    ),
    "separable convolution": (SEQUENCES, lambda: [layers.SeparableConv1D(3, 2)]),
}


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_layers_equal_a_loop(name, mode):
    keras.utils.set_random_seed(0)
    x, make_layers = AWKWARD[name]
    h = inputs = keras.Input(x.shape[1:], dtype=x.dtype)
    for layer in make_layers():
        h = layer(h)
    model = keras.Model(inputs, h)
    y = np.random.default_rng(1).normal(size=(4, *h.shape[1:])).astype("float32")
    expected = clipped_sum_by_loop(model, MSE, x, y, 0.05)
    assert_close(clipped_sum_by_fit(model, MSE, x, y, 0.05, **MODES[mode]), expected, 1e-3)


@pytest.mark.parametrize("twist", ["none", "frozen norm", "skip", "shared with the head"])
def test_a_convolutional_trunk_equals_a_loop(twist):
    keras.utils.set_random_seed(0)
    inputs, shared = keras.Input((12, 12, 2)), layers.Conv2D(4, 3, padding="same", use_bias=False)
    early = layers.Conv2D(4, 3, activation="tanh")(inputs)
    normalized = layers.GroupNormalization(
        2, gamma_initializer="random_normal", trainable=twist != "frozen norm"
    )(layers.MaxPooling2D(2, 1)(early))
    h = layers.MaxPooling2D()(layers.LeakyReLU()(shared(normalized)))
    if twist == "skip":
        h = h + layers.AveragePooling2D(4, 2)(early)
    h = shared(h) if twist == "shared with the head" else h
    model = keras.Model(inputs, layers.Dense(2, "softmax")(layers.Flatten()(h)))
    assert trunk.find_trunk(model)
    x, y = np.random.default_rng(0).normal(size=(5, 12, 12, 2)).astype("float32"), np.arange(5) % 2
    loss = keras.losses.sparse_categorical_crossentropy
    expected = clipped_sum_by_loop(model, loss, x[1:], y[1:], 0.1)
    assert_close(clipped_sum_by_fit(model, loss, x[1:], y[1:], 0.1, {"chunk_size": 3}), expected)
    x[0] = 3e38
    assert np.linalg.norm(clipped_sum_by_fit(model, loss, x, y, 0.1) - expected) < 0.1001


def test_one_dense_layer_applied_four_times_moves_by_at_most_the_clip():
    dense, inputs = layers.Dense(3, kernel_initializer="identity"), keras.Input((3,))
    model = keras.Model(inputs, dense(dense(dense(dense(inputs)))))
    moved = clipped_sum_by_fit(model, MSE, np.ones((1, 3)), np.full((1, 3), 100.0), 0.5)
    assert np.linalg.norm(moved) == pytest.approx(0.5, rel=1e-5)


def test_positions_that_cancel_cannot_hide_a_long_gradient():
    rng = np.random.default_rng(0)
    row, column = rng.normal(size=(2, 200, 1, 64)).astype("float32")
    inputs = np.concatenate([row, row * (1 + 1e-4 * rng.normal(size=row.shape))], 1) * 1e4
    gradients = np.concatenate([column, -column], 1)
    form = forms.OuterProducts(tf.constant(inputs, tf.float32), tf.constant(gradients))
    true = np.einsum("bti,bto->bio", form.inputs.numpy().astype(float), gradients)
    assert np.all(form.squared_norms().at_most >= np.sum(true**2, (1, 2)))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_one_record_whose_120_positions_nearly_cancel_moves_the_sum_by_the_clip(mode):
    rng, signs = np.random.default_rng(0), np.where(np.arange(120) % 2, 1.0, -1.0)[:, None]
    dense = layers.Dense(1024, use_bias=False, kernel_initializer="zeros")
    wrapped = private(keras.Sequential([keras.Input((120, 1024)), dense]), **MODES[mode])
    moves = []
    for gap in (2e-4, 4e-4, 8e-4) * 4:
        base = np.full(1024, rng.uniform(1, 2)) if len(moves) % 2 else rng.normal(size=1024)
        x = base + gap * signs * rng.choice([-1, 1], 1024)
        dense.kernel.assign(np.zeros((1024, 1024)))
        wrapped.fit(x[None], np.ones((1, 120, 1024)) * signs * 1e6, batch_size=1, verbose=0)
        moves.append(np.linalg.norm(flat(wrapped).astype(float)))
    assert 0.9999 < min(moves) <= max(moves) <= 1 + 1e-6


@pytest.mark.parametrize("bad", [1e30, np.nan, np.inf])
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_an_overflowing_example_adds_nothing(bad, mode):
    model = keras.Sequential([keras.Input((6, 4)), layers.Dense(8, "relu"), layers.Dense(1)])
    y, x = np.ones((4, 6, 1), "float32"), SEQUENCES.copy()
    x[0] = bad
    expected = clipped_sum_by_loop(model, MSE, x[1:], y[1:], 1.0)
    assert_close(clipped_sum_by_step(model, MSE, x, y, 1.0, **MODES[mode]), expected)
    if np.isfinite(bad):
        assert_close(clipped_sum_by_fit(model, MSE, x, y, 1.0, **MODES[mode]), expected)


class Draws(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, x):
        return x * self.draw(keras.ops.shape(x))


def coins(shape, uniform=keras.random.uniform):
    return 2 * keras.ops.round(uniform(shape))


RANDOM = {
    "dropout": lambda: layers.Dropout(0.5),
    "no seed": lambda: Draws(coins),
    "tf.random": lambda: Draws(lambda shape: coins(shape, tf.random.uniform)),
    "in a tf.function": lambda: Draws(tf.function(lambda _: coins((1, 2000)))),
    "in a lambda": lambda: layers.Lambda(lambda x: keras.random.dropout(x, 0.5)),
}


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", RANDOM)
def test_random_layers_draw_anew_for_each_example_and_step(name, mode):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2000,)), RANDOM[name](), linear(2000)])
    wrapped = private(model, lambda _, out: -out[:, 0], clip=1e6, seed=0, **MODES[mode])
    wrapped.fit(np.ones((8, 2000)), np.zeros(8), batch_size=8, steps_per_epoch=3, verbose=0)
    kept = flat(model) * 8 / 2  # How many of the 24 masks kept each feature.
    assert kept.mean() == pytest.approx(12, abs=0.3)
    assert kept.var() == pytest.approx(6, rel=0.15)


def test_a_random_cell_draws_anew_at_each_position():
    class Cell(layers.Layer):
        state_size = 2000

        def call(self, x, states):
            total = states[0] + coins((1, 2000))
            return total, [total]

    model = keras.Sequential([keras.Input((6, 1)), layers.RNN(Cell()), linear(2000)])
    wrapped = private(model, lambda _, out: -out[:, 0], clip=1e6, seed=0)
    wrapped.fit(np.ones((4, 6, 1)), np.zeros(4), batch_size=4, verbose=0)
    assert (flat(model) * 4 / 2).var() == pytest.approx(6, rel=0.15)


def test_fast_rules_hold_no_per_example_matrix():
    inputs = keras.Input((8,), dtype="int32")
    h = layers.Embedding(500, 64)(inputs)
    h = layers.MultiHeadAttention(2, 32)(h, h)
    h = layers.Conv1D(64, 3)(h)
    model = keras.Model(inputs, layers.Dense(50)(layers.Flatten()(h)))
    weights = [tf.constant(v.numpy()) for v in model.trainable_variables]
    found = per_example.example_gradients(
        model, model, weights, tf.ones((3, 8), "int32"), tf.zeros((3, 2), "int32")
    )
    for variable, form in zip(model.trainable_variables, found, strict=True):
        assert isinstance(form, forms.Explicit) == (variable.name == "bias")


def test_a_users_rule_is_used_and_a_wrong_one_is_refused_by_fit_and_clipped_anyway():
    class Mix(layers.Layer):
        def build(self, shape):
            self.matrix = self.add_weight(shape=(shape[-1], 3))

        def call(self, x):
            return x @ self.matrix

    factor = []

    @tfaudit.clipping_rule(Mix, weight="matrix")
    def _(layer, inputs, gradient):
        return tfaudit.OuterProducts(inputs[0] * factor[-1], gradient[0])

    model, y = keras.Sequential([keras.Input((6, 4)), Mix()]), np.ones((4, 6, 3), "float32")
    factor.append(1.0)
    expected = clipped_sum_by_loop(model, MSE, SEQUENCES, y, 0.5)
    assert_close(clipped_sum_by_fit(model, MSE, SEQUENCES, y, 0.5), expected)
    factor.append(1e6)
    with pytest.raises(
        tfaudit.SettingError, match=r"mix.* would not get the gradient.*clipping_rule"
    ):
        clipped_sum_by_fit(model, MSE, SEQUENCES, y, 0.5)
    moved = clipped_sum_by_step(model, MSE, SEQUENCES[:1], y[:1], 100.0)
    assert np.linalg.norm(moved) == pytest.approx(100, rel=1e-4)
