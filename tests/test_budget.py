"""The budget follows the weights by every route, or no ε is given."""

import json
import math
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from oracles import flat, linear, private

import tfaudit
from tfaudit import SettingError
from tfaudit.dp.keras import stamp

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 4)).astype("float32"), RNG.normal(size=(40, 1)).astype("float32")


def mlp():
    return keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1)])


def fresh(model=None, noise=1.0):
    return private(model or mlp(), noise=noise, optimizer=keras.optimizers.SGD(0.1))


def fit(wrapped, **options):
    wrapped.fit(X, Y, **{"batch_size": 10, "verbose": 0, **options})
    return wrapped


def epsilon_of(epochs, noise=1.0, **options):
    config = tfaudit.DPConfig(1.0, noise, 10, epochs, records=40, **options)
    return tfaudit.epsilon_upper_bound(config)


def words(wrapped):
    return " ".join(wrapped.privacy_statement().split())


READ_BACK = """
import json, keras, tensorflow as tf, tfaudit
from test_budget import fresh, mlp
from tfaudit import make_private

def from_checkpoint():
    wrapped = fresh()
    tf.train.Checkpoint(model=wrapped).read("checkpoint").expect_partial()
    return wrapped

def from_weights():
    wrapped = fresh()
    wrapped.load_weights("a.weights.h5")
    return wrapped

def frozen():
    model = keras.models.load_model("frozen.keras").model
    return keras.Sequential([keras.Input((4,)), model.layers[0], keras.layers.Dense(2)])

def from_plain_weights():
    model = mlp()
    model.load_weights("plain.weights.h5")
    return model

routes = {
    "plain": lambda: keras.models.load_model("plain.keras"),
    "plain weights": from_plain_weights,
    "h5": lambda: keras.models.load_model("a.h5").model,
    "keras": lambda: keras.models.load_model("a.keras").model,
    "checkpoint": lambda: from_checkpoint().model,
    "weights": lambda: from_weights().model,
    "frozen": frozen,
}
found = {}
for name, route in routes.items():
    tfaudit.dp.keras.ledger._trained_values.clear()  # As in a process of its own.
    found[name] = make_private(route()).epsilon()
print(json.dumps(found))
"""


@pytest.mark.slow
def test_every_kind_of_file_carries_the_budget_into_a_new_process_or_gives_no_epsilon(
    tmp_path, request
):
    wrapped = fit(fresh(), epochs=3)
    wrapped.save(tmp_path / "a.h5")
    wrapped.save(tmp_path / "a.keras")
    wrapped.save_weights(tmp_path / "a.weights.h5")
    tf.train.Checkpoint(model=wrapped).write(tmp_path / "checkpoint")
    wrapped.model.save(tmp_path / "plain.keras")
    wrapped.model.save_weights(tmp_path / "plain.weights.h5")
    wrapped.model.layers[0].trainable = False
    fresh(wrapped.model).save(tmp_path / "frozen.keras")
    code = f"import sys; sys.path.append({str(request.path.parent)!r})" + READ_BACK
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    found = json.loads(output.splitlines()[-1])
    assert [found.pop("plain"), found.pop("plain weights")] == [math.inf] * 2
    assert found == dict.fromkeys(["h5", "keras", "checkpoint", "weights", "frozen"], epsilon_of(3))
    with pytest.raises(SettingError, match="would leave their budget behind"):
        fresh().load_weights(tmp_path / "a.h5")


@pytest.mark.parametrize("shape", [(8,), (3, 5), (31,), (40, 50)])
def test_the_stamp_is_a_rounding_error_that_other_weights_lack(shape):
    drawn = RNG.normal(size=(1000, *shape)).astype("float32")
    assert not any(map(stamp.has_stamp, [*drawn, 0 * drawn[0], drawn[0].round()]))
    marked = stamp.stamped(drawn[0])
    assert stamp.has_stamp(marked)
    np.testing.assert_allclose(marked, drawn[0], rtol=2e-6)


def by_set_weights(model, folder):
    copy = mlp()
    copy.set_weights(model.get_weights())
    return copy


def by_a_plain_file(model, folder):
    model.save(folder / "plain.keras")
    return keras.models.load_model(folder / "plain.keras")


@pytest.mark.slow
@pytest.mark.parametrize("route", [by_set_weights, by_a_plain_file])
def test_a_copy_of_trained_values_has_their_budget(route, tmp_path):
    copy = route(fit(fresh(), epochs=2).model, tmp_path)
    assert fit(fresh(copy)).epsilon() == epsilon_of(3)


def test_files_of_format_1_open_with_their_budget_and_train_on(released):
    loaded = keras.models.load_model(released / "private.keras")
    blank = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    restored = private(blank, noise=1.0, optimizer=keras.optimizers.Adam())
    restored.optimizer.build(restored.trainable_variables)
    restored.load_weights(released / "private.weights.h5")
    np.testing.assert_array_equal(flat(loaded), flat(restored))
    assert int(loaded.optimizer.iterations) == int(restored.optimizer.iterations) > 0
    for wrapped in (loaded, restored):
        assert wrapped.epsilon() == pytest.approx(4.883617, abs=1e-6)
        assert tfaudit.make_private(wrapped.model).epsilon() == wrapped.epsilon()
    restored.fit(X, np.zeros((40, 2)), verbose=0)
    assert 4.9 < restored.epsilon() < math.inf


def test_a_checkpoint_of_format_1_brings_its_budget(tmp_path):
    old = tf.train.Checkpoint(_ledger_variable=tf.Variable([[1, 7, 0.25, 1, 12]], dtype=tf.float64))
    tf.train.Checkpoint(model=old).write(tmp_path / "old")
    wrapped = fresh()
    tf.train.Checkpoint(model=wrapped).read(tmp_path / "old").expect_partial()
    assert tfaudit.make_private(wrapped.model).epsilon() == epsilon_of(3)


def own_step(model):
    optimizer = tfaudit.DPOptimizer("sgd", 1.0, 1.0)
    tfaudit.private_step(model, optimizer, lambda x: model(x) ** 2, (X,), batch_size=10)


def plain_fit(model):
    model.compile("sgd", "mse")
    model.fit(X, Y, verbose=0)


def by_hand(model):
    model.set_weights([weights + X.mean() for weights in model.get_weights()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "epochs"),
    [(own_step, 0), (own_step, 1), (plain_fit, 0), (plain_fit, 1), (by_hand, 1)],
)
def test_epsilon_is_withheld_once_something_else_has_trained(change, epochs, tmp_path, caplog):
    wrapped = fit(fresh(), epochs=epochs)
    change(wrapped.model)
    assert wrapped.epsilon() == math.inf
    assert "make_private(model, spent=" in caplog.text
    assert "No ε is known" in fit(wrapped).privacy_statement()
    wrapped.save(tmp_path / "a.keras")
    assert keras.models.load_model(tmp_path / "a.keras").epsilon() == math.inf
    with pytest.raises(SettingError, match="No ε is known"):
        fit(fresh(wrapped.model, noise=None), target_epsilon=100)


def test_a_frozen_layer_that_is_trained_later_withholds_epsilon_only_where_it_was_used():
    model = mlp()
    model.layers[0].trainable = False
    wrapped = fit(fresh(model))
    model.layers[0].trainable = True
    other = keras.Sequential([keras.Input((4,)), model.layers[0], layers.Dense(1)])
    plain_fit(other)
    assert wrapped.epsilon() == tfaudit.make_private(model).epsilon() == math.inf
    assert tfaudit.make_private(other).epsilon() == 0


def test_a_layer_frozen_in_mid_fit_is_charged_for_all_that_trained_it():
    model = mlp()
    freeze = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model.layers[0], "trainable", False)
    )
    fit(fresh(model), epochs=3, callbacks=[freeze])
    assert tfaudit.make_private(keras.Sequential(model.layers[:1])).epsilon() == epsilon_of(3)


@pytest.mark.slow
def test_a_public_start_and_its_optimizer_cost_nothing(tmp_path):
    plain_fit(model := mlp())
    model.save_weights(tmp_path / "start.weights.h5")
    assert fit(private(model, noise=1.0, optimizer=model.optimizer)).epsilon() == epsilon_of(1)
    wrapped = fresh()
    with pytest.raises(ValueError, match=r"private\.model\.load_weights"):
        wrapped.load_weights(tmp_path / "start.weights.h5")
    wrapped.model.compile("sgd", "mse")
    wrapped.model.load_weights(tmp_path / "start.weights.h5")
    assert fit(wrapped).epsilon() == epsilon_of(1)


@pytest.mark.slow
def test_lora_and_a_new_head_keep_the_budget_through_a_file(tmp_path):
    model = mlp()
    model.layers[0].enable_lora(2)
    fit(fresh(model)).save(tmp_path / "lora.keras")
    loaded = keras.models.load_model(tmp_path / "lora.keras")
    loaded.model.layers[0].trainable = False
    assert loaded.epsilon() == epsilon_of(1)
    fit(fresh()).save_weights(tmp_path / "a.weights.h5")
    wider = fresh(keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(3)]))
    with pytest.warns(UserWarning):
        wider.load_weights(tmp_path / "a.weights.h5", skip_mismatch=True)
    assert wider.epsilon() == epsilon_of(1)


@pytest.mark.slow
def test_a_steered_run_resumes_from_a_checkpoint_in_mid_epoch(tmp_path):
    save = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_freq=7)
    callbacks = [keras.callbacks.EarlyStopping(patience=9), save]
    options = {"epochs": 4, "target_epsilon": 3, "validation_data": (X, Y), "callbacks": callbacks}
    fit(fresh(noise=None), **options)
    loaded = keras.models.load_model(tmp_path / "2.keras")
    assert stamp.has_stamp(loaded.get_weights()[0])
    assert 2.9 < fit(loaded, initial_epoch=2, **options).epsilon() <= 3


def test_a_loop_of_ones_own_is_charged_by_its_config():
    model = fit(fresh()).model
    own_step(model)
    loop = tfaudit.DPConfig(1.0, 1.0, 10, 2, records=40)
    assert tfaudit.make_private(model, spent=loop).epsilon() == epsilon_of(3)


@pytest.mark.slow
def test_a_federated_client_carries_its_budget_from_round_to_round():
    budget, weights = [], mlp().get_weights()
    for _ in range(3):
        model = mlp()
        model.set_weights(weights)
        client = fit(fresh(tfaudit.make_private(model, spent=budget)))
        budget = json.loads(json.dumps(client.budget()))
        weights = [
            (ours + theirs) / 2 for ours, theirs in zip(model.get_weights(), weights, strict=True)
        ]
    assert client.epsilon() == epsilon_of(3)
    with pytest.raises(SettingError, match="or a DPConfig"):
        tfaudit.make_private(mlp(), spent=3.0)


@pytest.mark.slow
@pytest.mark.parametrize("save_freq", [2, "epoch"])
def test_a_target_holds_through_interruptions(save_freq, tmp_path):
    def attempt(steps):
        def interrupt(batch, logs):
            if next(steps, None) is None:
                raise KeyboardInterrupt

        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=save_freq)
        wrapped = fresh(noise=None)
        callbacks = [backup, keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
        return fit(wrapped, epochs=5, target_epsilon=3, callbacks=callbacks)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            attempt(iter(range(6)))
    wrapped = attempt(iter(range(100)))
    assert 2.9 < wrapped.epsilon() <= 3
    assert len({charge["tag"] for charge in wrapped.budget()}) == 3


def test_a_target_that_is_used_up_is_refused():
    wrapped = fit(fresh(noise=None), target_epsilon=3)
    before = flat(wrapped)
    with pytest.raises(SettingError, match="budget is used up"):
        fit(wrapped, target_epsilon=3)
    np.testing.assert_array_equal(flat(wrapped), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("monitor", "source"),
    [("val_loss", {"validation_data": (X, Y)}), ("loss", {"unsafe_training_metrics": True})],
)
def test_steered_training_pays_for_its_plan_and_says_what_steered(monitor, source):
    stop = keras.callbacks.EarlyStopping(monitor, min_delta=1e9, restore_best_weights=True)
    wrapped = fit(fresh(), epochs=9, callbacks=[stop], **source)
    assert int(wrapped.optimizer.iterations) == 8
    assert wrapped.epsilon() == epsilon_of(9)
    assert f"steered by EarlyStopping on {monitor}" in words(wrapped)
    assert "steered" not in words(fit(fresh(), **source))


def test_a_callback_of_ones_own_that_stops_on_metrics_steers_too():
    wrapped = fresh()
    stop = keras.callbacks.LambdaCallback(
        lambda *_: None, lambda *_: setattr(wrapped, "stop_training", True)
    )
    fit(wrapped, epochs=9, callbacks=[stop], validation_data=(X, Y))
    assert wrapped.epsilon() == epsilon_of(9)
    assert "saw validation metrics" in words(wrapped)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"sampling": "shuffle"}, {"validation_split": 0.25}])
def test_the_statement_names_the_neighbours_for_which_epsilon_holds(options):
    assert "Whether or not one record takes part" in words(fit(fresh()))
    statement = words(fit(fresh(), **options))
    assert "not for adding or removing" in statement and "zero-out" in statement
    assert "takes part" not in statement


@pytest.mark.slow
def test_noise_and_clip_changed_in_mid_run_are_applied_and_charged():
    wrapped, seen = private(linear(10_000), noise=2.0, seed=0), [np.zeros(10_000)]

    def lower(epoch, logs):
        seen.append(flat(wrapped))
        wrapped.optimizer.noise_multiplier, wrapped.optimizer.l2_norm_clip = 1.0, 0.1

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=lower)]
    wrapped.fit(np.zeros((40, 10_000)), Y, 10, epochs=2, callbacks=callbacks, verbose=0)
    np.testing.assert_allclose(np.diff(seen, axis=0).std(1), [0.4, 0.02], rtol=0.03)
    assert wrapped.epsilon() == fit(fresh(fit(fresh(noise=2.0)).model)).epsilon()
    with pytest.raises(SettingError, match="noise_multiplier"):
        wrapped.optimizer.noise_multiplier = -1


def test_a_traced_loop_of_ones_own_follows_a_changed_noise():
    model, optimizer = (
        linear(10_000),
        tfaudit.DPOptimizer(keras.optimizers.SGD(1.0), 1.0, 2.0, seed=0),
    )

    @tf.function
    def step():
        tfaudit.private_step(model, optimizer, model, (tf.zeros((1, 10_000)),), batch_size=1)

    step()
    first, optimizer.noise_multiplier = flat(model), 0.5
    step()
    assert [first.std(), (flat(model) - first).std()] == pytest.approx([2, 0.5], rel=0.03)
