"""Trials train the model that the user's builder makes, from the starts that were asked for."""

import gc
import pickle
import subprocess
import sys
import textwrap

import cloudpickle
import faulty
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from test_checker import check_here

import tfaudit
from tfaudit import SettingError
from tfaudit.audits.preparation import prepare, resolve_builder
from tfaudit.audits.settings import Settings
from tfaudit.data.loading import to_records
from tfaudit.trials.backends.keras_state import KerasSettings
from tfaudit.trials.backends.observer import Observer
from tfaudit.trials.backends.user import UserTrials
from tfaudit.trials.jobs import Start

X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
Y = np.arange(40) % 2
CONFIG = tfaudit.DPConfig(1.0, 0.5, 10, 1)
QUICK = {"trials": 4, "calibration_trials": 2, "poison_size": 1, "neighbours": "flip"}


def stack(*hidden):
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(2)])


def subject_of(build, **settings):
    records = to_records(X, Y)
    return prepare(resolve_builder(build, records, None), records, Settings(**settings))[1]


@pytest.fixture(autouse=True)
def keras_is_left_as_it_was():
    settings, registered = KerasSettings.current(), dict(keras.saving.get_custom_objects())
    yield
    gc.unfreeze()
    keras.backend.clear_session(free_memory=False)
    settings.apply()
    for name in keras.saving.get_custom_objects().keys() - registered:
        if not name.startswith("tfaudit"):
            del keras.saving.get_custom_objects()[name]


@pytest.mark.slow
def test_workers_audit_a_saved_private_model_with_custom_layers_as_this_process_does(tmp_path):
    script = f"""
        import keras, numpy as np, tfaudit

        @keras.saving.register_keras_serializable("mine")
        class Doubled(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        class Scoped(Doubled):
            pass

        hidden = [Doubled(), Scoped(), keras.layers.Lambda(lambda x: x + 1, output_shape=(4,))]
        model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])
        tfaudit.make_private(model).save("private.keras")
        keras.config.enable_unsafe_deserialization()
        x, y = np.random.default_rng(0).normal(size=(40, 4)), np.arange(40) % 2
        with keras.saving.custom_object_scope({{"Scoped": Scoped}}):
            here, there = (
                tfaudit.audit("private.keras", x, y, tfaudit.{CONFIG!r}, workers=n, **{QUICK!r})
                for n in (0, 1)
            )
        np.testing.assert_allclose(here.scores_with, there.scores_with, rtol=1e-3, atol=1e-4)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_a_trainer_gets_the_global_policy_in_every_trial_and_scalar_weights():
    def build():
        normalization = layers.Normalization()
        normalization.adapt(X)
        return stack(normalization)

    def train(model, loss, x, y, config):
        assert model.layers[-1].dtype_policy.name == "mixed_float16"
        model.layers[-1].bias.assign(np.random.default_rng(config.seed).normal(size=2))

    keras.mixed_precision.set_global_policy("mixed_float16")
    settings = {**QUICK, "trials": 10, "workers": 1}
    result = tfaudit.audit(build, X, Y, CONFIG, trainer=train, **settings)
    assert result.models_trained > 20  # Keras's state is cleared after 16.


def test_settings_travel_with_the_subject():
    """Ray's workers get it through cloudpickle alone."""
    defaults, changed = (
        KerasSettings.current(),
        KerasSettings("float64", 1e-3, "channels_first", "float64"),
    )
    changed.apply()
    sent = cloudpickle.dumps(subject_of(lambda: stack()))
    defaults.apply()
    assert Observer(pickle.loads(sent)).model.weights[0].dtype == "float64"
    assert KerasSettings.current() == changed


@pytest.mark.parametrize(
    ("first", "later", "difference"),
    [
        (layers.ReLU, lambda: layers.Dense(3), "other shapes"),
        (lambda: layers.Activation("relu"), lambda: layers.Activation("tanh"), "other outputs"),
        (lambda: layers.Dropout(0.1), lambda: layers.Dropout(0.5), r"rate=0.5\) in place of"),
        (layers.ReLU, lambda: layers.ReLU(dtype="mixed_float16"), "mixed_float16"),
    ],
)
def test_a_builder_that_makes_another_model_for_the_trials_is_refused(first, later, difference):
    makers = iter([first, later])
    setup = subject_of(lambda: stack(next(makers)()))
    with pytest.raises(SettingError, match=f"another model.*{difference}"):
        Observer(setup)


def test_a_trainer_whose_file_sets_another_policy_is_refused(tmp_path):
    (tmp_path / "mixed.py").write_text(
        "import keras\nkeras.mixed_precision.set_global_policy('mixed_float16')\n"
        "def train(model, loss, x, y, config): pass\n"
    )
    setup = subject_of(stack, trainer=f"{tmp_path}/mixed.py:train")
    with pytest.raises(tfaudit.TrainerError, match=r"mixed_float16.*in the model's builder"):
        UserTrials(setup)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        KerasSettings("float32", 1e-7, "channels_last", "mixed_bfloat16"),
        KerasSettings("float32", 1e-7, "channels_first", "mixed_float16"),
    ],
)
def test_the_checker_blames_no_trainer_for_the_global_settings_of_its_file(settings):
    def train(model, loss, x, y, config):
        assert KerasSettings.current() == settings
        faulty.plain(model, loss, x, y, config)

    settings.apply()
    check = check_here(train)
    assert (check.findings, check.not_run) == ([], ["batch normalization"])


def test_a_builder_may_return_a_private_model():
    bench = Observer(subject_of(lambda: tfaudit.make_private(stack())))
    assert isinstance(bench.model, keras.Sequential)


class Scaled(layers.Layer):
    def __init__(self, make):
        super().__init__(name="scaled")
        self.make = make

    def build(self, shape):
        self.factor = self.make(self)

    def call(self, x):
        return x * self.factor


def added(initializer, shape=(4,)):
    return Scaled(lambda layer: layer.add_weight(shape=shape, initializer=initializer, name="w"))


def with_lora():
    model = stack()
    model.layers[0].enable_lora(2)
    return model


def seeded_inside():
    return stack(added(keras.initializers.RandomNormal(seed=1)))


@pytest.mark.parametrize(
    "build",
    [
        with_lora,
        seeded_inside,
        lambda: stack(added(None)),
        lambda: stack(added("random_normal", ())),
        lambda: stack(added("ones")),
        lambda: stack(Scaled(lambda _: keras.Variable("he_normal", (4,)))),
        lambda: stack(layers.Reshape((2, 2)), layers.LSTM(3), layers.LayerNormalization()),
    ],
)
def test_every_random_weight_is_redrawn_and_scaled_and_no_other(build):
    bench = Observer(subject_of(build))

    def start(seed=0, **options):
        return bench.draw_start(Start(**options), np.random.default_rng(seed))

    starts = start(), start(scale=0.5), start(fresh=True), start(fresh=True), start(1, fresh=True)
    for built, halved, fresh, again, other in zip(*starts, strict=True):
        is_random = not np.isin(built, (0, 1)).all()
        np.testing.assert_array_equal(halved, built / 2 if is_random else built)
        np.testing.assert_array_equal(fresh, again)
        assert np.array_equal(fresh, other) == np.array_equal(fresh, built) == (not is_random)


@pytest.mark.parametrize(
    "make",
    [
        lambda: added(lambda shape, dtype: tf.random.normal(shape)),
        lambda: added(lambda shape, dtype: keras.random.normal(shape, seed=1)),
        lambda: Scaled(lambda _: keras.Variable(tf.random.normal(()), name="w")),
    ],
)
def test_a_weight_that_cannot_be_redrawn_is_refused_by_name(make):
    bench, rng = Observer(subject_of(lambda: stack(make()))), np.random.default_rng(0)
    assert len(bench.draw_start(Start(), rng)) == 3
    for start in (Start(fresh=True), Start(scale=0.5)):
        with pytest.raises(SettingError, match=r"cannot tell for \S*scaled/w\. "):
            bench.draw_start(start, rng)


def test_a_seed_draws_the_starts_that_stored_audits_began_from():
    bench = Observer(subject_of(lambda: stack(layers.Dense(3))))
    first, _, second, _ = bench.draw_start(Start(fresh=True), np.random.default_rng(7))
    rng = np.random.default_rng(7)
    for kernel in (first, second):
        initializer = keras.initializers.GlorotUniform(int(rng.integers(1, 2**31 - 1)))
        np.testing.assert_array_equal(kernel, initializer(kernel.shape))


@pytest.mark.parametrize("inputs", [[keras.Input((4,))], []], ids=["built", "built on first use"])
def test_too_many_weights_are_refused_before_they_are_allocated(inputs):
    drawn = []

    def record(shape, dtype):
        drawn.append(shape)
        raise MemoryError

    def build():
        return keras.Sequential([*inputs, layers.Dense(10**8, kernel_initializer=record)])

    with pytest.raises(SettingError, match="past the limit of 100,000,000 weights"):
        subject_of(build)
    assert drawn == []
