"""The commands, as subprocesses."""

import json
import subprocess
import sys

import faulty
import numpy as np
import pytest

import tfaudit

pytestmark = pytest.mark.slow

QUICK = ["--classes=3,8", "--train_size=200", "--epochs=2", "--trials=30", "--calibration_trials=8"]
MODEL_FILE = """
import keras

def build():
    layers = keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")
    return keras.Sequential([keras.Input((8, 8, 1)), *layers])
"""


def read_strictly(folder):
    return json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)


def test_with_no_flags_it_proves_a_bound_and_prints_only_its_own_words(command, tmp_path):
    done = command("run")
    [folder] = (tmp_path / "tfaudit-results").iterdir()
    result = read_strictly(folder)
    assert done.returncode == 0
    assert (result["kind"], result["verdict"]) == ("pool", "no violation found")
    assert 1.5 < result["epsilon_lower"] < result["epsilon_upper"] <= 4 < result["epsilon_ceiling"]
    assert {"format_version", "verdict", "models_trained", "training_seconds"} < result.keys()
    assert {"tensorflow", "keras", "dp-accounting"} < result["versions"].keys()
    assert result["settings"]["dataset"] == "digits"
    assert "No violation found" in done.stdout
    assert all(
        line.startswith(("Up to ", "Training:"))
        for line in done.stderr.splitlines()
        if line.strip()
    )
    assert "left" in done.stderr
    assert (folder / "report.html").stat().st_size > 10_000


def test_noise_too_small_by_the_batch_size_is_a_violation(command, tmp_path):
    (tmp_path / "my model.py").write_text(MODEL_FILE)
    flags = (
        f"--trainer={faulty.__file__}:noise_too_small",
        "--model=my model.py:build",
        "--notune",
        "--poison_size=1",
    )
    done = command(
        "run",
        *QUICK,
        *flags,
        "--epsilon=1",
        "--claimed_epsilon=1",
        "--epochs=8",
        "--output_dir=out",
    )
    assert (done.returncode, read_strictly(tmp_path / "out")["verdict"]) == (3, "violation")


def test_a_sweep_of_a_saved_model_on_a_file(command, tmp_path, digits):
    tfaudit.model_builder("fnn", (8, 8, 1), 2)().save(tmp_path / "net.keras")
    np.savez(tmp_path / "mine.npz", x=digits.x, y=np.array(["a", "b"])[digits.y])
    done = command(
        "run",
        "--dataset=mine.npz",
        "--model=net.keras",
        *QUICK[2:],
        "--noise_multiplier=0,2",
        "--output_dir=out",
    )
    assert done.returncode == 1, done.stderr  # Without noise, nothing is claimed.
    assert "Inconclusive" in done.stdout
    assert [r["epsilon_upper"] is None for r in read_strictly(tmp_path / "out")["results"]] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--epoch=3", "Did you mean: epochs"),
        ("--trials=0", "trials must be"),
        ("--epochs=many", "--epochs=many"),
        ("--poison_size=1,x", "whole numbers"),
        ("--alpha=1.5", "alpha must be"),
        ("--init=zero", "init must be"),
        ("--model=resnet", "--model must be"),
        ("--trainer=missing.py:train", "Cannot read missing.py"),
        ("cifar10", "Unexpected argument"),
        ("--dataset=cifar11", "'cifar10'"),
        ("--dataset=missing.csv", "no file missing.csv"),
        ("--classes=0,12", "Unknown class '12'"),
        ("--batch_size=5000", "larger than the 1797 records"),
    ],
)
def test_a_bad_flag_gets_one_line(command, tmp_path, flag, message):
    done = command("run", flag)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert message in line
    assert not list(tmp_path.iterdir())


def test_check_exits_with_3_on_a_leak(command):
    done = command("check", f"--trainer={faulty.__file__}:noise_too_small")
    assert done.returncode == 3
    assert "too small by the batch size" in done.stdout


def test_scores_from_a_file_give_the_bound_and_a_report(command, tmp_path):
    rows = [f"{int(n < hits)};{side}" for side, hits in ((1, 400), (0, 50)) for n in range(500)]
    (tmp_path / "scores.csv").write_text("\n".join(["Score;Poisoned", *rows]))
    done = command(
        "score", "--scores=scores.csv", "--threshold=0.5", "--claimed_epsilon=1", "--output_dir=out"
    )
    assert done.returncode == 3
    assert read_strictly(tmp_path / "out")["epsilon_lower"] == pytest.approx(1.7709, abs=1e-4)
    assert (tmp_path / "out/report.html").exists()


def test_help_and_the_bounds_do_not_load_tensorflow():
    script = (
        "import runpy, sys, tfaudit\n"
        "tfaudit.epsilon_lower_bound([1], [0])\n"
        "tfaudit.epsilon_upper_bound(tfaudit.DPConfig(records=999))\n"
        "sys.argv[1:] = ['--help']\n"
        "try: runpy.run_module('tfaudit.run', run_name='__main__')\n"
        "finally: assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "--poison_size" in done.stdout


@pytest.mark.parametrize(
    ("name", "shape"), [("cifar10", (32, 32, 3)), ("fashion_mnist", (28, 28, 1))]
)
def test_real_data(real_data, name, shape):
    data = tfaudit.load_data(name, classes=(1, 0), train_size=1000)
    assert (data.x.shape, data.x.min(), data.x.max()) == ((1000, *shape), 0, 1)
    assert data.classes in [("automobile", "airplane"), ("Trouser", "T-shirt/top")]
    config = tfaudit.calibrate_noise(tfaudit.DPConfig(epochs=5, records=1000), 4)
    result = tfaudit.audit(tfaudit.model_builder("lr", shape, 2), data, None, config, trials=100)
    assert 0 < result.epsilon_lower < result.epsilon_upper
