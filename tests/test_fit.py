"""make_private, DPOptimizer and private_step, as users call them."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from oracles import (
    assert_close,
    clipped_sum_by_fit,
    clipped_sum_by_loop,
    flat,
    linear,
    minus_output,
    private,
)

import tfaudit
from tfaudit import SettingError

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(10, 4)).astype("float32"), RNG.integers(3, size=10)
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def mlp(**options):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "tanh", **options), layers.Dense(3, **options)]
    )


def custom_step(model, optimizer, x, y, batch_size, loss=keras.losses.mean_squared_error):
    tfaudit.private_step(
        model, optimizer, lambda x, y: loss(y, model(x)), (x, y), batch_size=batch_size
    )


def sgd(clip=1.0, noise=0.0, rate=1.0):
    return tfaudit.DPOptimizer(keras.optimizers.SGD(rate), clip, noise)


class Weights(keras.callbacks.Callback):
    """The weights after each step."""

    def on_train_begin(self, logs=None):
        self.seen = [flat(self.model)]

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(flat(self.model))


ENTRY_POINTS = {
    "arrays": lambda m, x, y: private(m).fit(x, y, batch_size=1, verbose=0),
    "eager fit": lambda m, x, y: private(m, run_eagerly=True).fit(x, y, batch_size=1, verbose=0),
    "tf.data": lambda m, x, y: private(m).fit(tf.data.Dataset.from_tensors((x, y)), verbose=0),
    "eager loop": lambda m, x, y: custom_step(m, sgd(), x, y, 1),
    "graph loop": lambda m, x, y: tf.function(custom_step)(m, sgd(), x, y, 1),
    "xla loop": lambda m, x, y: tf.function(custom_step, jit_compile=True)(m, sgd(), x, y, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_every_entry_point_clips(entry):
    model = linear(1)
    ENTRY_POINTS[entry](model, np.ones((1, 1), "float32"), np.full((1, 1), 100, "float32"))
    assert flat(model) == pytest.approx([1.0])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_ordinary_gradients_are_refused(policy):
    model, optimizer = linear(4), sgd()
    for _ in ("before a private step", "after one"):
        before, gradients = flat(model), [tf.ones((4, 1))]
        with pytest.raises(SettingError, match=r"make_private.*private_step"):
            optimizer.apply(gradients, model.trainable_variables)
        with pytest.raises(SettingError, match="make_private"):
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        model.dtype_policy = policy
        model.compile(optimizer, "mse")
        with pytest.raises(SettingError, match="make_private"):
            model.fit(X, Y, verbose=0)
        np.testing.assert_array_equal(flat(model), before)
        custom_step(model, optimizer, X, X[:, :1], 10)
        assert not np.array_equal(flat(model), before)


def test_a_private_model_takes_no_other_optimizer_or_batches():
    with pytest.raises(SettingError, match="DPOptimizer"):
        tfaudit.make_private(mlp()).compile("adam", "mse")
    with pytest.raises(SettingError, match="private_step"):
        private(linear(4)).train_on_batch(X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_noise_has_the_right_size_and_is_fresh_across_steps_epochs_and_variables(xla):
    inputs = keras.Input((10_000,))
    model = keras.Model(inputs, linear(10_000)(inputs) + linear(10_000)(inputs))
    wrapped = private(
        model, clip=0.3, noise=2.0, optimizer=keras.optimizers.SGD(0.5), seed=1, jit_compile=xla
    )
    watcher = Weights()
    wrapped.fit(
        np.zeros((8, 10_000)), np.zeros(8), batch_size=4, epochs=2, callbacks=[watcher], verbose=0
    )
    draws = np.diff(watcher.seen, axis=0).reshape(8, 10_000)
    np.testing.assert_allclose(draws.std(1), 0.5 * 2.0 * 0.3 / 4, rtol=0.03)
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 0.045


def test_a_custom_loop_draws_fresh_noise_at_each_call():
    model, optimizer = linear(10_000), sgd(0.3, 2.0)
    step = tf.function(lambda x: custom_step(model, optimizer, x, x[:, :1], 4), jit_compile=True)
    seen = [flat(model)]
    for _ in range(2):
        step(tf.zeros((0, 10_000)))  # An empty batch is a step too.
        seen.append(flat(model))
    draws = np.diff(seen, axis=0)
    np.testing.assert_allclose(draws.std(1), 0.15, rtol=0.05)
    assert abs(np.corrcoef(draws)[0, 1]) < 0.06


def seeded_run(noise, seed=None):
    keras.utils.set_random_seed(0)
    model = linear(64)
    private(model, minus_output, noise=noise, seed=seed).fit(
        np.eye(64), np.zeros(64), batch_size=16, verbose=0
    )
    return flat(model)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 1.0], ids=["batches", "noise"])
def test_only_a_dp_seed_repeats_a_run(noise):
    assert not np.array_equal(seeded_run(noise), seeded_run(noise))
    np.testing.assert_array_equal(seeded_run(noise, 5), seeded_run(noise, 5))


def test_saving_keeps_the_budget_and_nothing_that_replays_noise(tmp_path):
    x, y, seed = np.zeros((10, 2000)), np.zeros(10), 918_273_645
    wrapped = private(linear(2000), noise=1.0, optimizer=keras.optimizers.SGD(1.0), seed=seed)
    wrapped.fit(x, y, batch_size=2, verbose=0)
    first, path = flat(wrapped), tmp_path / "model.keras"
    wrapped.save(path)
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert str(seed).encode() not in content
    assert seed.to_bytes(4, "little") not in content

    moves = [first]
    for _ in range(2):
        loaded = keras.models.load_model(path)
        assert loaded.epsilon() == wrapped.epsilon()
        loaded.fit(x, y, batch_size=2, verbose=0)
        assert int(loaded.optimizer.iterations) == 10
        moves.append(flat(loaded) - first)
    assert np.abs(np.corrcoef(moves) - np.eye(3)).max() < 0.13
    ten_steps = tfaudit.DPConfig(noise_multiplier=1.0, batch_size=2, epochs=2, records=10)
    assert loaded.epsilon() == tfaudit.epsilon_upper_bound(ten_steps)


def test_checkpoints_carry_the_budget_and_never_refund_it(tmp_path):
    def trained():
        wrapped = private(mlp(), CROSS_ENTROPY, noise=1.0, optimizer=keras.optimizers.Adam())
        wrapped.fit(X, Y, batch_size=5, verbose=0)
        return wrapped

    wrapped = trained()
    spent = wrapped.epsilon()
    wrapped.save_weights(tmp_path / "a.weights.h5")
    prefix = tf.train.Checkpoint(model=wrapped).save(tmp_path / "checkpoint")
    assert not any("randomness" in name for name, _ in tf.train.list_variables(prefix))
    fresh = tfaudit.make_private(mlp())
    tf.train.Checkpoint(model=fresh).restore(prefix).expect_partial()
    assert fresh.epsilon() == spent

    wrapped.fit(X, Y, batch_size=5, verbose=0)
    twice = wrapped.epsilon()
    wrapped.load_weights(tmp_path / "a.weights.h5")
    assert wrapped.epsilon() == twice > spent
    assert tfaudit.make_private(wrapped.model).epsilon() == twice
    new_head = keras.Sequential([keras.Input((4,)), wrapped.model.layers[0], layers.Dense(1)])
    assert tfaudit.make_private(new_head).epsilon() == twice

    wrapped.model.save(tmp_path / "plain.keras")
    with zipfile.ZipFile(tmp_path / "plain.keras") as archive:
        assert b"tfaudit" not in archive.read("config.json")


@pytest.mark.slow
def test_trainable_batch_normalization_is_refused_and_frozen_is_untouched():
    norm = layers.BatchNormalization(name="norm")
    inner = keras.Sequential([layers.Dense(3), norm], name="inner")
    model = keras.Sequential([keras.Input((4,)), inner, layers.Dense(3)], name="outer")
    with pytest.raises(SettingError, match=r"outer/inner/norm.*GroupNormalization"):
        tfaudit.make_private(model)
    with pytest.raises(SettingError, match="outer/inner/norm"):
        custom_step(model, sgd(), X, X[:, :3], 10)
    norm.trainable = False
    before = norm.get_weights()
    wrapped = private(model, CROSS_ENTROPY, noise=1.0)
    wrapped.fit(X, Y, batch_size=5, verbose=0)
    np.testing.assert_array_equal(norm.get_weights(), before)
    norm.trainable = True
    with pytest.raises(SettingError, match="norm"):
        wrapped.fit(X, Y, verbose=0)


@pytest.mark.parametrize("plain_variable", [False, True])
def test_a_layer_that_remembers_its_inputs_is_refused(plain_variable):
    class Remembers(layers.Layer):
        def build(self, shape):
            weight = {"shape": (), "trainable": False, "initializer": "zeros", "name": "last"}
            self.last = (
                tf.Variable(0.0, trainable=False) if plain_variable else self.add_weight(**weight)
            )

        def call(self, x, training=False):
            if training:
                self.last.assign(tf.reduce_sum(x))
            return x

    model = keras.Sequential([keras.Input((4,)), Remembers(name="memory"), layers.Dense(1)])
    wrapped = private(model, noise=1.0)
    with pytest.raises(SettingError, match=r"changes .*memory"):
        wrapped.fit(X, Y, verbose=0)
    assert float(model.layers[0].last.numpy()) == 0
    assert wrapped.epsilon() == 0


def test_a_strategy_that_is_not_mirrored_is_refused():
    with tf.distribute.experimental.CentralStorageStrategy().scope():
        wrapped = private(linear(4))
    with pytest.raises(SettingError, match="CentralStorageStrategy is not supported"):
        wrapped.fit(X, Y)


def test_stateful_layers_and_own_train_steps_are_refused():
    class Own(keras.Model):
        def train_step(self, data):
            return {}

    with pytest.raises(SettingError, match="Own defines its own train_step"):
        tfaudit.make_private(Own())
    stateful = keras.Sequential(
        [keras.Input((3, 2), batch_size=4), layers.LSTM(2, stateful=True, name="rnn")]
    )
    with pytest.raises(SettingError, match="rnn is stateful"):
        tfaudit.make_private(stateful)


@pytest.mark.slow
def test_any_form_of_a_loss_gives_the_same_update():
    model, y = mlp(), RNG.normal(size=(10, 3)).astype("float32")
    expected = clipped_sum_by_loop(model, keras.losses.mean_squared_error, X, y, 2.0)
    reductions = ["sum", "sum_over_batch_size", "mean_with_sample_weight", None]
    for loss in [
        "mse",
        lambda a, b: (a - b) ** 2,
        *(keras.losses.MeanSquaredError(r) for r in reductions),
    ]:
        assert_close(clipped_sum_by_fit(model, loss, X, y, 2.0), expected)


@pytest.mark.slow
def test_chunks_change_neither_the_sum_nor_the_noise_nor_epsilon():
    outcomes = []
    for chunk_size, xla in [(1, True), (3, True), (3, False), (4, False), (16, True)]:
        wrapped = private(mlp(), CROSS_ENTROPY, noise=0.7, seed=3, jit_compile=xla)
        wrapped.fit(X, Y, batch_size=10, chunk_size=chunk_size, verbose=0)
        outcomes.append([*flat(wrapped), wrapped.epsilon()])
    np.testing.assert_allclose(outcomes, [outcomes[0]] * 5, atol=2e-6)


def test_fit_draws_poisson_batches_divides_by_the_expected_size_and_traces_once():
    traces = []

    def loss(y, outputs):
        traces.append(not tf.executing_eagerly())
        return minus_output(y, outputs)

    wrapped, watcher = private(linear(100), loss, seed=0), Weights()
    wrapped.fit(np.eye(100), np.zeros(100), batch_size=10, verbose=0)
    traces.clear()
    wrapped.fit(
        np.eye(100), np.zeros(100), batch_size=10, epochs=100, callbacks=[watcher], verbose=0
    )
    uses = np.diff(watcher.seen, axis=0) * 10
    assert np.isin(uses.round(2), (0, 1)).all()
    assert uses.sum(1).mean() == pytest.approx(10, abs=0.3)
    assert uses.sum(1).var() == pytest.approx(9, abs=1.3)
    assert not any(traces)


def test_empty_batches_add_noise_and_count():
    wrapped, watcher = private(linear(500), noise=1.0, seed=0), Weights()
    wrapped.fit(np.zeros((30, 500)), np.zeros(30), batch_size=1, callbacks=[watcher], verbose=0)
    np.testing.assert_allclose(np.diff(watcher.seen, axis=0).std(1), np.ones(30), rtol=0.15)
    config = tfaudit.DPConfig(noise_multiplier=1.0, batch_size=1, epochs=1, records=30)
    assert wrapped.epsilon() == tfaudit.epsilon_upper_bound(config)


def test_three_records_are_divided_by_four():
    model = linear(3)
    custom_step(model, sgd(), 9 * np.eye(3, dtype="float32"), np.zeros(3), 4, minus_output)
    assert flat(model) == pytest.approx([0.25] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_clips_and_noises_in_float32(policy):
    model = mlp(dtype=policy)
    one = clipped_sum_by_fit(model, CROSS_ENTROPY, X[:1], Y[:1], 0.3)
    assert np.linalg.norm(one) == pytest.approx(0.3, rel=1e-5)
    moved = []
    for each in (mlp(dtype=policy), mlp()):
        wrapped = private(each, CROSS_ENTROPY, clip=1e-3, noise=1e3, seed=0)
        assert isinstance(wrapped.optimizer, tfaudit.DPOptimizer)
        wrapped.fit(X, Y, batch_size=10, verbose=0)
        moved.append(flat(each))
    np.testing.assert_allclose(*moved, atol=5e-6)


def test_without_clipping_or_noise_it_is_plain_adam_with_its_schedule_and_regularizer():
    def adam():
        return keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))

    ours, plain = (mlp(kernel_regularizer=keras.regularizers.L2(0.1)) for _ in range(2))
    private(ours, CROSS_ENTROPY, clip=1e6, optimizer=adam()).fit(
        X, Y, batch_size=10, epochs=6, verbose=0
    )
    plain.compile(adam(), CROSS_ENTROPY)
    plain.fit(X, Y, batch_size=10, epochs=6, verbose=0)
    np.testing.assert_allclose(flat(ours), flat(plain), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
def test_a_target_epsilon_counts_what_was_spent_before(sampling):
    wrapped = private(mlp(), CROSS_ENTROPY, noise=None)
    for target in (0.1, 1, 8, 50):
        wrapped.fit(
            X, Y, batch_size=3, epochs=2, target_epsilon=target, sampling=sampling, verbose=0
        )
        assert 0.98 * target < wrapped.epsilon() <= target
    with pytest.raises(SettingError, match="spent already"):
        wrapped.fit(X, Y, target_epsilon=2)
    with pytest.raises(SettingError, match="either"):
        wrapped.fit(X, Y)


@pytest.mark.slow
def test_logs_hold_epsilon_and_validation_but_no_training_figures(capsys):
    wrapped = private(mlp(), CROSS_ENTROPY, noise=1.0, metrics=["accuracy"])
    history = wrapped.fit(X, Y, batch_size=4, epochs=2, validation_split=0.2).history
    assert set(history) == {"epsilon", "val_loss", "val_accuracy"}
    assert history["epsilon"][0] < history["epsilon"][1] == wrapped.epsilon()
    assert f"epsilon: {wrapped.epsilon():.4f}" in capsys.readouterr().out
    assert history["val_loss"][1] == pytest.approx(wrapped.evaluate(X[8:], Y[8:], verbose=0)[0])
    np.testing.assert_allclose(wrapped.predict(X, verbose=0), wrapped.model(X), atol=1e-6)
    asked = wrapped.fit(X, Y, verbose=0, unsafe_training_metrics=True).history
    assert set(asked) == {"epsilon", "loss", "accuracy"}
    statement = " ".join(wrapped.privacy_statement().split())
    assert "Poisson" in statement and "Not covered" in statement


@pytest.mark.slow
def test_callbacks_can_stop_and_steer_and_only_steps_taken_are_charged():
    wrapped = private(mlp(), CROSS_ENTROPY, noise=1.0)

    def stop(batch, logs):
        wrapped.stop_training = batch == 4

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=stop),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.0),
    ]
    before = flat(wrapped)
    history = wrapped.fit(X, Y, batch_size=1, epochs=9, callbacks=callbacks, verbose=0).history
    np.testing.assert_array_equal(flat(wrapped), before)
    five_steps = private(mlp(), CROSS_ENTROPY, noise=1.0)
    five_steps.fit(X, Y, batch_size=1, steps_per_epoch=5, verbose=0)
    assert history["epsilon"] == [wrapped.epsilon()] == [five_steps.epsilon()]


@pytest.mark.slow
def test_several_inputs_and_outputs_from_dicts_and_datasets():
    inputs = {"a": keras.Input((4,)), "b": keras.Input((2,))}
    h = layers.Dense(5, "tanh")(layers.Concatenate()([inputs["a"], inputs["b"]]))
    model = keras.Model(inputs, {"kind": layers.Dense(3)(h), "size": layers.Dense(1)(h)})
    x, y = {"a": X, "b": X[:, :2]}, {"kind": Y, "size": X[:, :1]}

    def joint(y, out):
        return CROSS_ENTROPY(y["kind"], out["kind"]) + 3 * (y["size"] - out["size"]) ** 2

    expected = clipped_sum_by_loop(model, joint, x, y, 2.0)
    losses, shares = {"kind": CROSS_ENTROPY, "size": "mse"}, {"kind": 1.0, "size": 3.0}
    assert_close(clipped_sum_by_fit(model, losses, x, y, 2.0, loss_weights=shares), expected)
    before, start = model.get_weights(), flat(model)
    records, wrapped = (
        tf.data.Dataset.from_tensor_slices((x, y)),
        private(model, losses, 2.0, loss_weights=shares),
    )
    for dataset in (records, records.shuffle(10).batch(3)):
        model.set_weights(before)
        wrapped.fit(dataset, batch_size=10, verbose=0)
        assert_close((start - flat(model)) * 10, expected)
    assert set(wrapped.evaluate(x, y, return_dict=True, verbose=0)) == {
        "loss",
        "kind_loss",
        "size_loss",
    }
    for repeated in (records.repeat(), records.repeat(2).batch(5)):
        with pytest.raises(SettingError, match="repeats its records"):
            wrapped.fit(repeated)


@pytest.mark.slow
def test_weights_scale_a_loss_and_class_weights_its_clip_norm_too(caplog):
    model, by_class = mlp(), {0: 0.1, 1: 1.0, 2: 5.0}
    weights = np.array([by_class[label] for label in Y], "float32")
    expected = clipped_sum_by_loop(model, CROSS_ENTROPY, X, Y, 2.0, weights)
    assert_close(
        clipped_sum_by_fit(model, CROSS_ENTROPY, X, Y, 2.0, {"sample_weight": weights}), expected
    )
    assert "sample_weight scales each loss before clipping" in caplog.text
    expected = sum(
        clipped_sum_by_loop(
            model,
            CROSS_ENTROPY,
            X[label == Y],
            Y[label == Y],
            2.0 * weight / 5,
            weights[label == Y],
        )
        for label, weight in by_class.items()
    )
    assert_close(
        clipped_sum_by_fit(model, CROSS_ENTROPY, X, Y, 2.0, {"class_weight": by_class}), expected
    )


def test_an_unbuilt_subclassed_model_learns():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.out = layers.Dense(2)

        def call(self, x):
            return self.out(x)

    x = RNG.normal(size=(2000, 4))
    y = (x[:, 0] > 0).astype(int)
    wrapped = private(Net(), CROSS_ENTROPY, noise=1.0, seed=0, metrics=["accuracy"])
    wrapped.fit(x, y, batch_size=200, epochs=3, verbose=0)
    assert wrapped.evaluate(x, y, verbose=0)[1] > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X, "y": Y[:3]}, "equally many"),
        ({"x": X, "y": Y, "batch_size": 11}, "larger than the 10 records"),
        ({"x": X, "y": Y, "batch_size": 0}, "batch_size"),
        ({"x": iter([(X, Y)])}, "draws its own batches"),
        ({"x": X, "y": Y, "sampling": "uniform"}, "sampling"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SettingError, match=message):
        private(mlp(), CROSS_ENTROPY).fit(**arguments)
