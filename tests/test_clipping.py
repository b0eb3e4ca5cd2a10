"""The private step against a loop over examples."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from oracles import assert_close, clipped_sum_by_fit, clipped_sum_by_loop, flat, linear, private

import tfaudit
from tfaudit.dp import forms, per_example, trunk

MODES = {
    "eager": {"run_eagerly": True},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}
MSE = keras.losses.mean_squared_error


class Gate(layers.Layer):
    """Has no rule, and would mix examples if it saw a batch."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.gain + keras.ops.mean(x, axis=0, keepdims=True)


def random_architecture(seed):
    """A model over images, sequences or tokens, and inputs for it."""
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
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(h)))
    return model, x.astype(inputs.dtype), rng.normal(size=(5, 2)).astype("float32")


@pytest.mark.parametrize("seed", range(12))
def test_random_architectures_equal_a_loop_in_every_mode(seed):
    model, x, y = random_architecture(seed)
    clip = [0.3, 3.0, 1e4][seed // 3 % 3]
    expected = clipped_sum_by_loop(model, MSE, x, y, clip)
    for options in MODES.values():
        assert_close(clipped_sum_by_fit(model, MSE, x, y, clip, **options), expected)


@pytest.mark.parametrize("seed", range(12))
def test_adding_any_record_moves_the_sum_by_at_most_the_clip(seed):
    model, x, y = random_architecture(seed)
    optimizer = tfaudit.DPOptimizer(keras.optimizers.SGD(1.0), 0.7, 0.0)
    before, start = model.get_weights(), flat(model)

    @tf.function(input_signature=[tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in (x, y)])
    def step(x, y):
        tfaudit.private_step(model, optimizer, lambda x, y: MSE(y, model(x)), (x, y), batch_size=1)

    def total(x, y):
        model.set_weights(before)
        step(x, y)
        return start - flat(model)

    base = total(x[:4], y[:4])
    moves = []
    for scale in (1, 1e3, 1e12, 1e30, np.nan):
        wild_x, wild_y = x.copy(), y.copy()
        (wild_x if x.dtype.kind == "f" else wild_y)[4] *= scale
        moves.append(np.linalg.norm(total(wild_x, wild_y) - base))
    assert 0.1 < max(moves) <= 0.7 * (1 + 1e-4)
    assert moves[-1] < 1e-5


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
    x[0] = np.nan
    assert_close(clipped_sum_by_fit(model, loss, x, y, 0.1, {"chunk_size": 3}), expected)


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
    assert np.all(form.squared_norms() >= np.sum(true**2, (1, 2)))


@pytest.mark.parametrize("bad", [1e30, np.nan, np.inf])
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_an_overflowing_example_adds_nothing(bad, mode):
    model = keras.Sequential([keras.Input((6, 4)), layers.Dense(8, "relu"), layers.Dense(1)])
    y, x = np.ones((4, 6, 1), "float32"), SEQUENCES.copy()
    x[0] = bad
    expected = clipped_sum_by_loop(model, MSE, x[1:], y[1:], 1.0)
    assert_close(clipped_sum_by_fit(model, MSE, x, y, 1.0, **MODES[mode]), expected)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_dropout_has_a_mask_for_each_example_and_step(mode):
    model = keras.Sequential([keras.Input((2000,)), layers.Dropout(0.5), linear(2000)])
    wrapped = private(model, lambda _, out: -out[:, 0], clip=1e6, seed=0, **MODES[mode])
    wrapped.fit(np.ones((8, 2000)), np.zeros(8), batch_size=8, steps_per_epoch=3, verbose=0)
    kept = flat(model) * 8 / 2  # How many of the 24 masks kept each feature.
    assert kept.mean() == pytest.approx(12, abs=0.3)
    assert kept.var() == pytest.approx(6, rel=0.15)


def test_fast_rules_hold_no_per_example_matrix():
    inputs = keras.Input((8,), dtype="int32")
    h = layers.Embedding(500, 64)(inputs)
    h = layers.MultiHeadAttention(2, 32)(h, h)
    h = layers.Conv1D(64, 3)(h)
    model = keras.Model(inputs, layers.Dense(50)(layers.Flatten()(h)))
    weights = [tf.constant(v.numpy()) for v in model.trainable_variables]
    found = per_example.example_gradients(
        model, model, weights, tf.ones((3, 8), "int32"), tf.zeros((3, 0, 2))
    )
    for variable, form in zip(model.trainable_variables, found, strict=True):
        assert isinstance(form, forms.Explicit) == (variable.name == "bias")


def test_a_users_rule_is_used_and_even_a_wrong_one_is_clipped():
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
    moved = clipped_sum_by_fit(model, MSE, SEQUENCES[:1], y[:1], 100.0)
    assert np.linalg.norm(moved) == pytest.approx(100, rel=1e-4)
