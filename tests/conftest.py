import os
import pathlib
import subprocess
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tfaudit
from tfaudit.data import catalogue


@pytest.fixture(scope="session")
def digits():
    return tfaudit.load_data("digits", classes=(3, 8), train_size=200)


@pytest.fixture
def quick_audit(digits):
    """An audit of 200 digits that takes a second or two."""

    def audit(model="lr", noise=0.5, sampling="poisson", **settings):
        build = (
            tfaudit.model_builder(model, (8, 8, 1), 2) if model in ("lr", "fnn", "cnn") else model
        )
        config = tfaudit.DPConfig(1.0, noise, 50, 3, 0.15, sampling)
        settings = {"trials": 30, "calibration_trials": 10, "poison_size": 2, **settings}
        return tfaudit.audit(build, digits.x, digits.y, config, **settings)

    return audit


@pytest.fixture
def command(tmp_path):
    """Runs `python -m tfaudit.NAME` in an empty folder."""

    def run(name, *flags):
        arguments = [sys.executable, "-m", f"tfaudit.{name}", *map(str, flags)]
        environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
        return subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )

    return run


@pytest.fixture
def real_data():
    for name in ("cifar10", "fashion_mnist"):
        if not catalogue.is_prepared(name):
            pytest.skip(f"TFDS has no {name} on this machine, and tests download nothing.")


@pytest.fixture
def tf_privacy_python():
    python = os.environ.get("TFAUDIT_TF_PRIVACY_PYTHON")
    if not python:
        pytest.skip("TFAUDIT_TF_PRIVACY_PYTHON does not name an interpreter with TF Privacy 0.9.")
    return python


@pytest.fixture
def repository():
    return pathlib.Path(__file__).parents[1]


@pytest.fixture
def released(repository):
    """Files that version 0.2.0 wrote."""
    folder = repository.parent / "shared" / "released" / "0.2.0"
    if not folder.is_dir():
        pytest.skip(f"There are no released files in {folder}.")
    return folder
