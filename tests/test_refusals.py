"""What would leak, or spend the budget on nothing, is refused by name before the first step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from oracles import flat, linear, private

import tfaudit
from tfaudit import SettingError
from tfaudit.data.datasets import to_arrays
from tfaudit.dp.keras import preflight

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)).astype("float32"), np.arange(12) % 2
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def net(*front, outputs=2, shape=(4,), dtype="float32"):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *front, layers.Dense(outputs)])


def refusal(model, loss, x, y=None, **options):
    """The message, once it is certain that nothing was spent or changed."""
    wrapped, before = private(model, loss, noise=1.0), model.get_weights()
    with pytest.raises(SettingError) as raised:
        wrapped.fit(x, y, batch_size=4, verbose=0, **options)
    assert wrapped.budget() == []
    np.testing.assert_equal(model.get_weights(), before)
    return str(raised.value)


class Tally(layers.Layer):
    def __init__(self, how):
        super().__init__(name="tally")
        self.how, self.total = how, self.add_weight((), "zeros", trainable=False, name="total")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.how(self.total, tf.reduce_sum(x))
        return x


WRITES = {
    "tf.function": tf.function(lambda total, value: total.assign_add(value)),
    "raw variable": tf.function(lambda total, value: total.value.assign_add(value)),
    "branch": lambda total, value: tf.cond(
        value > 0, lambda: total.value.assign(value), lambda: value
    ),
    "loop": lambda total, value: tf.while_loop(
        lambda at: at < 1, lambda at: [at + 1 + 0 * total.value.assign_add(value)], [0.0]
    ),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_in_a_nested_graph_is_refused(how):
    model = net(Tally(WRITES[how]), layers.GRU(2), shape=(2, 2))
    assert "The model changes" in refusal(model, SPARSE, X.reshape(12, 2, 2), Y)


def adapted(layer, data):
    layer.adapt(data)
    return layer


ADAPTED = {
    "normalization": lambda: net(adapted(layers.Normalization(name="it"), X)),
    "integers": lambda: net(
        adapted(layers.IntegerLookup(name="it", output_mode="multi_hot"), Y), dtype="int64"
    ),
    "bins": lambda: net(adapted(layers.Discretization(num_bins=3, name="it"), X)),
    "strings": lambda: net(
        adapted(layers.StringLookup(name="it", output_mode="count"), ["a", "b"]), dtype="string"
    ),
    "text": lambda: net(
        adapted(layers.TextVectorization(name="it", output_mode="count"), ["a b"]),
        shape=(1,),
        dtype="string",
    ),
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_an_adapted_layer_is_refused_unless_declared_public(kind, tmp_path):
    model = ADAPTED[kind]()
    with pytest.raises(SettingError, match=r"/it was adapted.*public=\['it'\]"):
        tfaudit.make_private(model)
    tfaudit.make_private(model, public=["it"]).save(tmp_path / "a.keras")
    assert keras.models.load_model(tmp_path / "a.keras").epsilon() == 0


def test_adapting_later_is_noticed_and_fixed_statistics_are_fine():
    wrapped = private(
        net(layers.Normalization(name="late"), layers.Normalization(mean=1, variance=2)),
        SPARSE,
        noise=1.0,
    )
    wrapped.fit(X, Y, verbose=0)
    wrapped.model.layers[0].adapt(X)
    assert wrapped.epsilon() == np.inf
    with pytest.raises(SettingError, match="late was adapted"):
        wrapped.fit(X, Y)
    with pytest.raises(SettingError, match="'lat' names no layer"):
        tfaudit.make_private(wrapped, public=["lat"])
    tfaudit.make_private(wrapped, public=["late"], spent=[])
    assert "Declared public, and not covered" in wrapped.privacy_statement()


def test_mixup_is_refused():
    with pytest.raises(SettingError, match="blends the examples"):
        tfaudit.make_private(net(layers.MixUp(), shape=(4, 4, 3)))


def test_float8_is_refused():
    model = net()
    model.quantize("float8")
    with pytest.raises(SettingError, match="float8"):
        tfaudit.make_private(model)


def cox(y, risk):
    risk = risk[:, 0]
    at_risk = tf.cast(y[None, :, 0] >= y[:, None, 0], tf.float32)
    return -y[:, 1] * (risk - tf.math.log(tf.reduce_sum(at_risk * tf.exp(risk), 1)))


def ranking(y, scores):
    higher = tf.cast(y[:, :1] > y[None, :, 0], tf.float32)
    return tf.reduce_mean(higher * tf.nn.softplus(tf.transpose(scores) - scores))


def correlation(y, outputs):
    a, b = (part - tf.reduce_mean(part) for part in (y[:, :1], outputs))
    return -tf.reduce_sum(a * b) / tf.sqrt(tf.reduce_sum(a**2) * tf.reduce_sum(b**2) + 1e-8)


@pytest.mark.parametrize("loss", [cox, ranking, correlation])
def test_a_loss_that_compares_examples_is_refused(loss):
    y = np.stack([RNG.random(12), Y], 1)
    assert "compares the examples" in refusal(net(outputs=1), loss, X, y)


def test_a_model_that_learns_only_from_comparing_examples_is_refused():
    centred = layers.Lambda(lambda h: h - tf.reduce_mean(h, 0))
    message = refusal(net(layers.Dense(3, name="first"), centred), SPARSE, X, Y)
    assert "first/kernel learns only from how the examples of a batch compare" in message


def test_labels_and_tokens_out_of_range_are_refused():
    assert "Record 1 cannot be trained on" in refusal(net(), SPARSE, X, Y + 1)
    assert "run from 1 to 2" in refusal(net(outputs=1), "binary_crossentropy", X, Y + 1)
    model = net(layers.Embedding(5, 2), layers.Flatten(), dtype="int32")
    assert "number of outputs or of embeddings" in refusal(
        model, SPARSE, np.eye(12, 4, -3, int) * 5, Y
    )


def test_tokens_are_checked_in_each_column_and_labels_for_each_output():
    ids = keras.Input((2,), dtype="int32")
    h = layers.Embedding(50, 2)(ids[:, 0]) + layers.Embedding(5, 2)(ids[:, 1])
    model = keras.Model(ids, [layers.Dense(1, name="price")(h), layers.Dense(1, name="churn")(h)])
    x, losses = (
        np.stack([np.arange(12) * 4, Y], 1),
        {"price": "mse", "churn": "binary_crossentropy"},
    )
    assert "run from 1 to 2" in refusal(model, losses, x, [X[:, 0], Y + 1])
    x[5, 1] = 7
    assert "Record 5 cannot be trained on" in refusal(model, losses, x, [X[:, 0], Y])
    assert private(model, losses).fit(x % 5, [X[:, 0], Y], verbose=0).epoch == [0]


def test_a_gradient_that_is_nan_for_most_records_is_refused():
    model = net(layers.Lambda(keras.ops.log))
    assert "have a gradient that is NaN" in refusal(model, SPARSE, -np.abs(X), Y)


def test_a_fit_that_cannot_start_spends_nothing():
    model = net(layers.Dense(3, trainable=False))
    wrapped = private(model, SPARSE, noise=1.0)
    wrapped.fit(X, Y, verbose=0)
    spent, model.layers[0].trainable = wrapped.epsilon(), True
    with pytest.raises(ValueError, match="Unknown variable"):
        wrapped.fit(X, Y, verbose=0)
    assert wrapped.epsilon() == spent


@pytest.mark.parametrize("gap", [np.nan, np.inf, None])
def test_missing_values_are_refused(gap):
    x, y = X.astype(object), X[:, :1].astype(object)
    x[[3, 7], 2] = y[5] = gap
    assert "x has missing or infinite values in 2 of 12 records, such as record 3" in refusal(
        net(), SPARSE, x, Y
    )
    assert "y has missing or infinite values in 1 of 12" in refusal(linear(4), "mse", X, y)


def test_gaps_that_the_model_fills_are_fine():
    model = net(layers.Lambda(lambda x: tf.where(tf.math.is_nan(x), 0.0, x)))
    before = flat(model)
    private(model, SPARSE).fit(np.where(X > 1, np.nan, X), Y, verbose=0)
    assert np.abs(flat(model) - before).max() > 0.01


def test_all_problems_are_listed_at_once_with_their_remedies():
    model = net(
        layers.Normalization(name="scale"), layers.BatchNormalization(name="norm", trainable=False)
    )
    wrapped, x = private(model, SPARSE), X.copy()
    model.layers[0].adapt(X)
    model.layers[1].trainable, x[2] = True, np.nan
    with pytest.raises(SettingError, match="There are 4 problems") as raised:
        wrapped.fit(x, Y + 1)
    for remedy in ("GroupNormalization", "public=['scale']", "Fill them in", "count from 0"):
        assert remedy in str(raised.value)


class Hidden(layers.Layer):
    """Reads its weight in a way that Keras does not see."""

    def __init__(self, how):
        super().__init__(name="hidden")
        self.how, self.gain = how, self.add_weight((4,), "ones", name="gain")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.how(self.gain, x)


def in_a_custom_gradient(gain, x):
    @tf.custom_gradient
    def scaled(x):
        return x * gain, lambda up, variables=None: (up * gain, [tf.reduce_sum(up * x, 0)])

    return scaled(x)


@pytest.mark.parametrize("how", [in_a_custom_gradient, lambda gain, x: x * gain._value])
def test_a_weight_that_would_get_no_gradient_is_refused(how):
    assert "hidden/gain" in refusal(net(Hidden(how)), SPARSE, X, Y)


RECORDS = tf.data.Dataset.from_tensor_slices((X, Y))
ONE, RANGE = tf.data.Dataset.from_tensors, tf.data.Dataset.range
OVERSAMPLED = {
    "repeat in flat_map": lambda: RECORDS.flat_map(lambda x, y: ONE((x, y)).repeat(1 + 2 * y)),
    "repeat in interleave": lambda: RECORDS.interleave(lambda x, y: ONE((x, y)).repeat(2)),
    "concatenate": lambda: RECORDS.concatenate(RECORDS.filter(lambda x, y: y > 0)),
    "sample": lambda: tf.data.Dataset.sample_from_datasets([RECORDS, RECORDS.take(3)]),
    "stack and unbatch": lambda: RECORDS.map(
        lambda x, y: (tf.stack([x, x]), tf.stack([y, y]))
    ).unbatch(),
    "a flipped copy": lambda: RECORDS.concatenate(RECORDS.map(lambda x, y: (x[::-1], y))),
    "a few flipped": lambda: RECORDS.take(3).concatenate(RECORDS.take(3).map(lambda x, y: (-x, y))),
    "jitter": lambda: RECORDS.flat_map(
        lambda x, y: RANGE(2 * y).map(lambda _: (x + tf.random.normal([4]), y))
    ),
    "the whole set again": lambda: RANGE(2).flat_map(lambda _: RECORDS),
    "a set for each angle": lambda: RANGE(2).flat_map(
        lambda at: RECORDS.map(lambda x, y: (tf.roll(x, at, 0), y))
    ),
    "tiled batches": lambda: RECORDS.batch(2).map(
        lambda x, y: (tf.repeat(x, 2, 0), tf.repeat(y, 2))
    ),
    "centred batches": lambda: RECORDS.batch(6).map(lambda x, y: (x - tf.reduce_mean(x, 0), y)),
    "mixup in a batch": lambda: RECORDS.batch(6).map(
        lambda x, y: (x + tf.random.uniform([]) * x[::-1], y)
    ),
    "mixup of two sets": lambda: tf.data.Dataset.zip(
        *(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12).batch(4) for _ in "ab")
    ).map(lambda a, b: (a[0] + b[0], a[1])),
    "rejection": lambda: RECORDS.repeat().take(30),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", OVERSAMPLED)
def test_a_data_set_that_oversamples_is_refused(how):
    assert "repeats its records" in refusal(net(), SPARSE, OVERSAMPLED[how]())


FLAGS = tf.data.Dataset.from_tensor_slices((np.sign(X[:, :1] * np.ones(4)), Y))
EACH_ONCE = {
    "folds": lambda: RECORDS.take(4).concatenate(RECORDS.skip(4)).batch(3),
    "equal records, by class": lambda: FLAGS.filter(lambda x, y: y == 0).concatenate(
        FLAGS.filter(lambda x, y: y == 1)
    ),
    "zipped halves": lambda: tf.data.Dataset.zip(
        RECORDS.map(lambda x, y: x), RECORDS.map(lambda x, y: y)
    ),
    "shards": lambda: RANGE(3).interleave(lambda at: RECORDS.shard(3, at)),
    "parts by number": lambda: RANGE(3).flat_map(
        lambda at: tf.data.Dataset.from_tensor_slices(
            (tf.constant(X)[at::3], tf.constant(Y)[at::3])
        )
    ),
    "unbatched": lambda: RECORDS.batch(5).flat_map(
        lambda *batch: tf.data.Dataset.from_tensor_slices(batch)
    ),
    "scaled batches": lambda: RECORDS.batch(5).map(lambda x, y: (x / 2, y)).unbatch(),
    "augmented batches": lambda: RECORDS.batch(5).map(lambda x, y: (x + tf.random.normal([4]), y)),
}


@pytest.mark.parametrize("how", EACH_ONCE)
def test_a_data_set_that_uses_each_record_once_is_read_whole(how):
    x, y = to_arrays(EACH_ONCE[how]()).parts
    assert (x.shape, y.sum()) == (X.shape, Y.sum())


def test_a_data_set_past_the_limit_is_refused_without_being_read():
    read = []
    huge = tf.data.Dataset.range(10**8).map(
        lambda at: tf.numpy_function(lambda: read.append(1) or X[0], [], tf.float32)
    )
    huge = huge.map(lambda x: (tf.ensure_shape(x, [4]) * tf.ones((1000, 1)), 0))
    assert "values" in refusal(net(shape=(1000, 4)), SPARSE, huge)
    assert not read


@pytest.mark.parametrize("shape", [(300_000,), (9_000, 40), (3_000, 100), (9_000, 5, 8), (1, 3)])
@pytest.mark.parametrize("gap", [0, np.nan, np.inf, -np.inf])
def test_extreme_records_are_found_across_blocks(shape, gap):
    part = np.random.default_rng(0).integers(10**4, size=shape).astype(np.float32)  # With ties.
    part.flat[-2] = gap
    table = part if shape[-1] in (3, 40) else part.reshape(-1, 1)
    ends = np.r_[table.argmin(0), table.argmax(0)] // (len(table) // len(part))
    assert preflight._extreme_rows(part) == ends.tolist()
