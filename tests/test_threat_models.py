"""An attack gets what its threat model grants, and the report says what was done."""

import json
import os
import shutil

import array_trainer
import keras
import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.attacks.base import AttackerView
from tfaudit.attacks.lookups import looks_inputs_up
from tfaudit.audits import compiled
from tfaudit.report.repeat import python_call
from tfaudit.trials.backends.engine import Engine

FEW = {"trials": 4, "calibration_trials": 2, "poison": tfaudit.ClipBKD(tune=False), "workers": 0}
ARRAYS = f"--trainer={array_trainer.__file__}:logistic_regression"
FLAGS = "--model=none", "--classes=3,8", "--epochs=2", "--notune", "--workers=1", "--output_dir=out"


def words(report):
    return " ".join(str(report).split())


@pytest.fixture
def observed(monkeypatch):
    """All that reaches an attack from the trained models."""
    seen, train = [], Engine.__call__

    def spy(engine, job):
        done = train(engine, job)
        seen.extend(done.observations if job.arm.name != "pilot" else [])
        return done

    monkeypatch.setattr(Engine, "__call__", spy)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("init", ["known", "random"])
def test_a_random_start_is_withheld(quick_audit, observed, init):
    """A start this large drowns the poison, unless the attack can take it away again."""
    result = quick_audit(
        noise=0, sampling="shuffle", init=init, init_scale=100, poison=tfaudit.ClipBKD(tune=False)
    )
    assert {seen.start_logits is not None for seen in observed} == {init == "known"}
    changes = np.array([seen.weight_changes[0] for seen in observed])
    assert changes.std() < 0.1 if init == "known" else changes.std() > 5
    assert (result.epsilon_lower > 0) == (init == "known")


@pytest.mark.slow
@pytest.mark.parametrize("access", ["weights", "outputs"])
@pytest.mark.parametrize(
    "poison", [tfaudit.ClipBKD(), tfaudit.Backdoor(), tfaudit.Poison(np.ones((8, 8, 1)), 0)]
)
def test_access_to_outputs_withholds_the_weights(quick_audit, observed, poison, access):
    quick_audit(access=access, **FEW | {"poison": poison})
    assert {seen.weight_changes is not None for seen in observed} == {access == "weights"}


def test_gradient_canaries_do_not_get_round_that(quick_audit):
    with pytest.raises(SettingError, match="access=weights"):
        quick_audit(access="outputs", poison=tfaudit.GradientCanaries())


@pytest.mark.slow
def test_the_ceiling_is_that_of_the_poison_size_that_ran(quick_audit):
    result = quick_audit(noise=3, poison_size=(1, 8), claimed_epsilon=1.5)
    assert result.evidence["poison_size"] == 8
    perfect = tfaudit.epsilon_lower_bound([1] * 30, [0] * 30, group_size=8, threshold=0.5)
    assert result.epsilon_ceiling == pytest.approx(perfect, rel=0.1)
    assert "could not have refuted it" in words(result)


@pytest.mark.slow
def test_a_claim_that_the_noise_does_not_support_is_said(quick_audit, capsys):
    result = quick_audit(claimed_epsilon=0.3, progress=True, **FEW)
    for said in (capsys.readouterr().err, words(result), result.html()):
        assert "too small for the claim ε = 0.3" in said
    assert "too small" not in words(quick_audit(claimed_epsilon=100, **FEW))


@pytest.mark.slow
def test_the_noise_follows_the_claim_and_an_array_trainer_is_described(command, tmp_path):
    done = command("run", ARRAYS, *FLAGS, "--claimed_epsilon=0.3", "--trials=200")
    result = tfaudit.load_result(tmp_path / "out")
    assert (done.returncode, result.epsilon_upper) == (0, pytest.approx(0.3, rel=0.01))
    assert "the trainer's own start, access to outputs" in done.stdout
    assert "fixed" not in done.stdout + result.html()
    assert (result.settings["init"], result.settings["access"]) == (None, "outputs")
    assert python_call(result).startswith("tfaudit.audit(None, x, y")


@pytest.mark.slow
def test_noise_that_is_given_stays_and_names_may_be_any_bytes(command, tmp_path, digits):
    data, trainer, folder = map(os.fsdecode, (b"d\xe9.npz", b"t\xe9.py", b"o\xe9"))
    np.savez(tmp_path / data, x=digits.x, y=digits.y)
    shutil.copy(array_trainer.__file__, tmp_path / trainer)
    result = tfaudit.audit(
        None,
        tfaudit.load_data(tmp_path / data),
        None,
        tfaudit.DPConfig(batch_size=50, epochs=1),
        **FEW | {"workers": 1},
        trainer=f"{tmp_path / trainer}:logistic_regression",
        output_dir=tmp_path / folder,
        command=data,
    )
    assert b"t\\udce9.py" in str(result).encode()
    assert "d\\udce9.npz" in (tmp_path / folder / "report.html").read_text()
    assert json.dumps(tfaudit.load_result(tmp_path / folder).as_dict(), ensure_ascii=False).encode()

    given = f"--dataset={data}", "--classes=0,1", "--claimed_epsilon=0.3", "--epsilon=2"
    done = command("run", ARRAYS, *FLAGS, *given, "--trials=4")
    assert "d\\udce9.npz: 200 records of shape (8, 8, 1), 2 classes, labels from 'y'" in done.stdout
    assert tfaudit.load_result(tmp_path / "out").epsilon_upper == pytest.approx(2, rel=0.01)


def compiled_model(optimizer, loss):
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.compile(optimizer, loss)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_an_optimizer_and_a_loss_that_are_not_used_are_said(quick_audit, tmp_path, capsys, saved):
    compiled_model("adam", "hinge").save(tmp_path / "net.keras")
    model = tmp_path / "net.keras" if saved else lambda: compiled_model("adam", "hinge")
    result = quick_audit(model, progress=True, **FEW)
    assert result.as_dict()["compiled_with"] == {"optimizer": "Adam (rate 0.001)", "loss": "hinge"}
    for said in (capsys.readouterr().err, words(result), result.html()):
        assert "and hinge, but is audited with plain SGD at rate 0.15 and cross-entropy" in said


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_so_is_the_optimizer_of_a_private_model(quick_audit, tmp_path, saved):
    def build():
        layers = [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
        private = tfaudit.make_private(keras.Sequential(layers))
        private.compile(tfaudit.DPOptimizer("adam", 1.0, 1.0), CROSS_ENTROPY(from_logits=True))
        return private

    build().save(tmp_path / "private.keras")
    result = quick_audit(tmp_path / "private.keras" if saved else build, **FEW)
    assert result.compiled_with == {"optimizer": "Adam (rate 0.001)"}


SGD, CROSS_ENTROPY = keras.optimizers.SGD, keras.losses.SparseCategoricalCrossentropy


@pytest.mark.parametrize(
    ("optimizer", "loss", "unused"),
    [
        (lambda: SGD(0.15), CROSS_ENTROPY(from_logits=True), []),
        (lambda: SGD(0.15), [keras.losses.binary_crossentropy], []),
        (lambda: keras.optimizers.LossScaleOptimizer(SGD(0.15)), None, []),
        (lambda: SGD(0.5), "sparse_categorical_crossentropy", ["SGD (rate 0.5)"]),
        (lambda: SGD(0.15, 0.9), None, ["SGD (rate 0.15, momentum=0.9)"]),
        (lambda: SGD(keras.optimizers.schedules.CosineDecay(0.15, 9)), None, ["SGD (a schedule)"]),
        (
            lambda: None,
            keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
            ["CategoricalCrossentropy (label_smoothing=0.1)"],
        ),
    ],
)
def test_only_a_real_difference_is_said(tmp_path, optimizer, loss, unused):
    model = compiled_model(optimizer(), loss)
    model.save(tmp_path / "net.keras")
    for file in (None, tmp_path / "net.keras"):
        assert [*compiled.not_used(model, file, tfaudit.DPConfig(), False).values()] == unused


class Tokens(keras.layers.Embedding):
    pass


def own_table(inputs):
    return keras.ops.take(np.eye(9, dtype="float32"), keras.ops.cast(inputs[:, 1:], "int32"), 0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Tokens(9, 2),
        lambda: keras.layers.ReversibleEmbedding(9, 2),
        lambda: keras.Sequential([keras.layers.Embedding(9, 2)]),
        lambda: keras.layers.IntegerLookup(vocabulary=[1, 2], output_mode="multi_hot"),
        lambda: keras.layers.CategoryEncoding(9),
        lambda: keras.layers.Hashing(9, output_mode="multi_hot"),
        lambda: keras.layers.Lambda(own_table),
    ],
)
def test_no_inputs_are_made_up_for_a_model_that_looks_them_up(layer):
    x = np.ones((4, 3), "float32")
    model = keras.Sequential([keras.Input((3,)), layer(), keras.layers.Flatten()])
    with pytest.raises(SettingError, match="looks its inputs up"):
        AttackerView(x, np.arange(4) % 2, (0, 1), model).quiet_inputs(1, (1.0,), None)


def test_an_image_of_bytes_is_not_taken_for_ids():
    layers = [keras.Input((3,), dtype="uint8"), keras.layers.Rescaling(1 / 255)]
    assert not looks_inputs_up(keras.Sequential(layers), np.ones((4, 3), "float32"))


def test_gpu_memory_is_shared_before_the_model_is_built(quick_audit, monkeypatch):
    def build():
        raise SettingError(f"growth is {os.environ.get('TF_FORCE_GPU_ALLOW_GROWTH')}")

    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    with pytest.raises(SettingError, match="growth is true"):
        quick_audit(build)
