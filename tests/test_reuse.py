"""Stored trials are used only where they are still true, and that is always said."""

import argparse
import json
import math
import os
import re
import sqlite3
import subprocess
import sys

import array_trainer
import keras
import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError, StorageError
from tfaudit import run as commands
from tfaudit.audits.verdicts import ACCUSING
from tfaudit.mechanism import accounting
from tfaudit.trials.identity import Part
from tfaudit.trials.store import REPORT_FILES, Store, Trial

CONFIG = tfaudit.DPConfig(1.0, 8.0, 200, 1)


@pytest.fixture
def audit(digits, tmp_path):
    """Audits a trainer whose noise is set in a file, where no digest sees it."""
    file = tmp_path / "noise"

    def train(x, y, config):
        seed = config.seed if file.read_text().split()[1] == "seeded" else None
        share = float(file.read_text().split()[0]) / CONFIG.noise_multiplier
        changes = {"noise_multiplier": share * config.noise_multiplier, "seed": seed}
        return array_trainer.logistic_regression(x, y, type(config)(**vars(config) | changes))

    def run(noise=8, randomness="seeded", **settings):
        file.write_text(f"{noise} {randomness}")
        options = {"trials": 30, "calibration_trials": 6, "poison_size": 1, "claimed_epsilon": 1}
        options |= {"poison": tfaudit.ClipBKD(tune=False), "output_dir": tmp_path / "out"}
        return tfaudit.audit(
            None, digits, None, CONFIG, trainer=train, workers=1, **options | settings
        )

    return run


def interrupt(folder):
    for name in REPORT_FILES:
        (folder / name).unlink()
    store = sqlite3.connect(folder / "trials.sqlite")
    store.executescript("DELETE FROM trials WHERE trial >= 20 OR arm LIKE 'control%'")
    store.close()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.slow
def test_a_trainer_that_lost_its_noise_does_not_get_its_old_pass(audit, tmp_path, capsys):
    pool = {"poison": None, "poison_size": (), "calibration_trials": None, "trials": 300}
    assert audit(**pool)
    before = files_in(tmp_path / "out")
    again = audit(noise=0, progress=True, **pool)
    assert again.verdict in ACCUSING
    assert (again.kind, again.models_reused) == ("pool", 0)
    assert files_in(tmp_path / "out/earlier-1") == before
    assert "earlier-1" in capsys.readouterr().err


@pytest.mark.slow
def test_a_finished_audit_is_reused_on_request_and_that_is_said(audit, tmp_path, capsys):
    first, again = audit(), audit(reuse=True, progress=True)
    assert "reused" not in str(first)
    assert again.scores_with == first.scores_with
    assert "Reusing the trials" in capsys.readouterr().err
    for words in (str(again), (tmp_path / "out/report.html").read_text()):
        assert "81 of the 81 models were reused" in words  # 8 are controls.
    assert json.loads((tmp_path / "out/result.json").read_text())["models_reused"] == 81
    with pytest.raises(SettingError, match="trials of other code"):
        audit(noise=0, reuse=True, trials=40)
    assert audit(reuse=True, trials=40).models_reused == 81


@pytest.mark.slow
def test_an_interrupted_audit_goes_on_only_with_the_same_code(audit, tmp_path):
    whole = audit()
    interrupt(tmp_path / "out")
    with pytest.raises(SettingError, match="trials of other code"):
        audit(noise=7)
    resumed = audit()
    assert (resumed.scores_with, resumed.models_reused) == (whole.scores_with, 53)
    interrupt(tmp_path / "out")
    assert audit(noise=0, reuse=False).verdict == "violation"


@pytest.mark.slow
def test_code_with_randomness_of_its_own_goes_on_only_if_it_was_interrupted(
    audit, tmp_path, capsys
):
    audit(randomness="fresh")
    interrupt(tmp_path / "out")
    assert audit(randomness="fresh", progress=True).models_reused == 53
    assert capsys.readouterr().err.count("could not be checked") == 1
    assert audit(noise=0, randomness="fresh").verdict == "violation"


@pytest.mark.slow
def test_a_refusal_tells_how_to_go_on_where_the_same_epsilon_now_gives_other_noise(
    tmp_path, monkeypatch
):
    def run(*flags):
        trainer = f"--trainer={array_trainer.__file__}:logistic_regression"
        common = "--model=none --classes=3,8 --epochs=1 --trials=30 --notune --poison_size=1"
        commands.FLAGS.unparse_flags()
        commands.FLAGS(["run", trainer, *common.split(), "--workers=1", "--delta=1e-13", *flags])
        return commands.audit("")

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            accounting, "noise_for", lambda *_: math.pi
        )  # An earlier accountant's answer.
        stored = run("--epsilon=2")
    interrupt(next(tmp_path.glob("tfaudit-results/*")))
    with pytest.raises(SettingError, match="without --epsilon") as refusal:
        run("--epsilon=2")
    resumed = run(*re.findall(r"--\w+=[^ ,]+", str(refusal.value)))
    assert resumed.scores_with == stored.scores_with
    assert resumed.models_reused == stored.models_trained - 36  # 4 + 10 a side, and 8 controls.


def network(activation):
    layers = [keras.layers.Flatten(name="flat"), keras.layers.Dense(4, activation, name="hidden")]
    layers = [keras.Input((8, 8, 1), name="x"), *layers, keras.layers.Dense(2, name="out")]
    model = keras.Sequential(layers, name="net")
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.get_weights()])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("part", ["builder", "score"])
def test_a_builder_and_a_score_are_users_code_too(digits, tmp_path, part):
    flags = argparse.Namespace(activation="relu", scale=1)
    poison = tfaudit.Poison(digits.x[0], digits.classes[0], score=lambda z: flags.scale * z[0, 0])
    build = tfaudit.model_builder("lr", (8, 8, 1), 2)
    if part == "builder":
        build, poison = lambda: network(flags.activation), tfaudit.ClipBKD(tune=False)

    def sweep():
        options = {"trials": 4, "poison_size": 1, "access": "outputs", "output_dir": tmp_path}
        return tfaudit.sweep(build, digits, None, [CONFIG], poison=poison, **options).results[0]

    first = sweep()
    flags.activation, flags.scale = "tanh", 2
    second = sweep()
    assert not second.models_reused
    assert second.scores_with != first.scores_with
    for name in REPORT_FILES:  # As if the sweep had stopped in a later audit.
        (tmp_path / name).unlink()
    assert sweep().models_reused == second.models_trained


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_file_saved_again_with_another_activation_is_noticed(quick_audit, tmp_path, frozen):
    path = tmp_path / "net.keras"

    def audit(activation):
        network(activation).save(path)
        model = tfaudit.model_builder("lr", (8, 8, 1), 2, path) if frozen else path
        options = {"poison": tfaudit.Backdoor(), "trials": 4, "calibration_trials": 2}
        return quick_audit(model, output_dir=tmp_path / "out", **options)

    assert audit("relu").models_trained == audit("relu").models_reused
    with pytest.raises(SettingError, match="model file's layers"):
        audit("tanh")


def test_a_librarys_state_is_no_part_of_the_digest(tmp_path):
    (tmp_path / "dist-packages").mkdir()
    (tmp_path / "dist-packages/library.py").write_text(
        "import os\nSTATE = os.getpid()\ndef layer(): return STATE\nclass Model: place = STATE"
    )
    script = (
        "from library import Model, layer\nfrom tfaudit.trials.digests import fingerprint\n"
        "print(fingerprint(lambda: Model(layer())))"
    )
    paths = os.pathsep.join([str(tmp_path / "dist-packages"), *sys.path])
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": paths}
    assert len({subprocess.check_output(command, env=environment) for _ in range(2)}) == 1


def overwrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def execute(path, statement):
    store = sqlite3.connect(path)
    store.executescript(statement)
    store.close()


DAMAGE = {
    "no database": lambda path: overwrite(path, lambda data: b"text" * 999),
    "cut short": lambda path: overwrite(path, lambda data: data[: len(data) // 2]),
    "emptied": lambda path: overwrite(path, lambda data: b""),
    "a page lost": lambda path: overwrite(path, lambda data: data[:-4096] + bytes(4096)),
    "a table lost": lambda path: execute(path, "DROP TABLE trials"),
    "no identity": lambda path: execute(path, "DELETE FROM notes"),
    "a torn note": lambda path: execute(path, "UPDATE notes SET value = '{'"),
    "a torn trial": lambda path: execute(path, "UPDATE trials SET numbers = x'00'"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_store_is_called_so_and_left_alone(tmp_path, name):
    folder = tmp_path / "unlocked"
    store = Store(folder, {"seed": Part(0)})
    store.add("arm", {trial: Trial(np.ones(50), None) for trial in range(100)}, 1.0)
    store.close()
    (folder / "result.json").write_text("{}")
    DAMAGE[name](folder / "trials.sqlite")
    before = files_in(folder)
    with pytest.raises(StorageError, match=r"is damaged.*another output_dir"):
        Store(folder, {"seed": Part(0)}).trials("arm", 100)
    assert files_in(folder) == before


def small_sweep(build, x, y, noises, folder, **settings):
    configs = [tfaudit.DPConfig(1.0, noise, 100, epochs) for epochs, noise in enumerate(noises, 1)]
    settings |= {"trials": 25, "calibration_trials": 4, "poison_size": 1, "output_dir": folder}
    return tfaudit.sweep(build, x, y, configs, poison=tfaudit.ClipBKD(tune=False), **settings)


@pytest.mark.slow
def test_a_sweep_that_was_interrupted_while_training_anew_goes_on(digits, tmp_path):
    def build():
        return tfaudit.model_builder("lr", (8, 8, 1), 2)()

    small_sweep(build, digits, None, [1], tmp_path)
    [audit] = (path for path in tmp_path.iterdir() if path.is_dir())
    interrupt(audit)
    assert small_sweep(build, digits, None, [1], tmp_path).results[0].models_reused
    assert not small_sweep(build, digits, None, [1], tmp_path).results[0].models_reused


@pytest.mark.slow
def test_a_sweep_says_what_varied_and_that_an_earlier_one_left_records(digits, tmp_path):
    data = tfaudit.model_builder("lr", (8, 8, 1), 2), digits.x, digits.y
    assert "pass it on" not in str(small_sweep(*data, [1], tmp_path))
    small_sweep(*data, [1], tmp_path, include_records=True)
    small_sweep(*data, [2, 2], tmp_path)
    words = str(tfaudit.load_result(tmp_path))
    assert "pass it on" in words
    assert "clip  epochs  start" in words


@pytest.mark.slow
def test_trials_of_another_dtype_policy_are_not_reused(quick_audit, tmp_path):
    quick_audit(output_dir=tmp_path)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        with pytest.raises(SettingError, match="mixed_bfloat16"):
            quick_audit(output_dir=tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")
