"""Unusual terminals, backends, systems and clusters. Windows and Ray are mocks."""

import os
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.tasks.classification import Classification
from tfaudit.trials.jobs import TrainingSetup
from tfaudit.trials.pools import cluster, local, placement

SCORES = "score,poisoned\n" + "".join(f"{n % 7},{n % 2}\n" for n in range(40))
LONG_RUN = tfaudit.DPConfig(epochs=10_000, records=1000)


def python(folder, *arguments, **environment):
    options = {"cwd": folder, "env": os.environ | environment, "capture_output": True}
    return subprocess.run([sys.executable, *arguments], **options, encoding="utf-8", check=False)


def setup(build_model=None, trainer=None):
    x = np.zeros((1000, 64), np.float32)
    return TrainingSetup(x, np.zeros(1000, int), Classification(2), build_model, trainer=trainer)


@pytest.mark.parametrize(
    ("encoding", "flag", "status", "words"),
    [
        ("cp1252", "--scores=scores.csv", 0, "ε"),
        ("ascii", "--help", 0, "δ"),
        ("utf-8:strict", b"--scores=caf\xe9.csv", 2, r"no file caf\udce9.csv"),
    ],
)
def test_commands_print_in_any_encoding(tmp_path, encoding, flag, status, words):
    (tmp_path / "scores.csv").write_text(SCORES)
    done = python(tmp_path, "-m", "tfaudit.score", flag, PYTHONIOENCODING=encoding)
    assert done.returncode == status, done.stderr
    assert words in done.stdout + done.stderr


@pytest.mark.slow
def test_commands_take_tensorflow_whatever_the_backend_and_share_the_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    code = (
        "from tfaudit import cli; cli.import_tensorflow_quietly(); import keras, os; "
        "print(keras.backend.backend(), os.environ['KERAS_BACKEND'], "
        "os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    )
    done = python(tmp_path, "-c", code, KERAS_BACKEND="torch")
    assert done.stdout.split() == ["tensorflow", "torch", "true"], done.stderr


@pytest.mark.parametrize(("build_model", "backend"), [(print, "tensorflow"), (None, "torch")])
def test_only_a_trainer_of_arrays_keeps_its_backend(monkeypatch, build_model, backend):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setattr(placement.functools, "partial", lambda *_: lambda: os.getenv)
    pool = placement.open_pool(setup(build_model, print), LONG_RUN, 1, workers=1)
    monkeypatch.undo()
    try:
        assert list(pool.run(["KERAS_BACKEND"])) == [("KERAS_BACKEND", backend)]
    finally:
        pool.close()


@pytest.mark.parametrize("timeout", [1e7, 1e300, local.NO_TIMEOUT])
def test_a_timeout_may_be_as_long_as_one_likes(monkeypatch, timeout):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    pool = local.Workers(lambda: print, 1, timeout=timeout)
    try:
        assert list(pool.run(["ε"])) == [("ε", None)]
    finally:
        pool.close()


def test_windows_trains_in_process_and_names_what_needs_workers(monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    monkeypatch.setattr(placement, "_WORKER_BYTES", 1)
    assert isinstance(placement.open_pool(setup(), LONG_RUN, 1000), local.Workers)
    monkeypatch.setattr(local, "sys", types.SimpleNamespace(platform="win32"))
    assert isinstance(placement.open_pool(setup(), LONG_RUN, 1000), local.InProcess)
    for needs_workers in (
        lambda: placement.open_pool(setup(), LONG_RUN, 1000, workers=2),
        lambda: placement.open_pool(setup(trainer=print), LONG_RUN, 1000),
        lambda: tfaudit.check_trainer(lambda model, loss, x, y, config: None),
    ):
        with pytest.raises(SettingError, match="do not run on Windows"):
            needs_workers()


@pytest.fixture
def ray(monkeypatch):
    """A Ray that is initialized already. Nothing is started, and no socket is opened."""
    fake = mock.MagicMock()
    fake.exceptions.RayError = ConnectionError
    fake.get_runtime_context().gcs_address = "192.0.2.1:6379"
    fake.cluster_resources.return_value = {}
    fake.remote()().options().remote = lambda *arguments: arguments[-1]
    monkeypatch.setitem(sys.modules, "ray", fake)
    cards = {"all": [types.SimpleNamespace(address=a) for a in ("127.0.0.1", "192.0.2.1")]}
    monkeypatch.setattr(cluster.psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(cluster.socket, "gethostbyname", lambda h: {"head": "192.0.2.1"}.get(h, h))
    return fake


@pytest.mark.parametrize(("grown", "in_flight"), [({"CPU": 256}, 512), ({"CPU": 64, "GPU": 4}, 8)])
def test_a_cluster_that_grows_is_filled(ray, monkeypatch, grown, in_flight):
    monkeypatch.setattr(cluster, "_MEASURE_SECONDS", 0)
    seen = []

    def wait(running, timeout):
        seen.append(len(running))
        ray.cluster_resources.return_value = grown
        return running[: len(seen) > 1], None  # Nothing finishes on an empty cluster.

    ray.wait = wait
    done = [job for job, _ in cluster.Cluster(print, "auto", {}).run(range(1000))]
    assert (done, seen[:2]) == (list(range(1000)), [2, in_flight])
    ray.remote()().options.assert_called_with(num_gpus="GPU" in grown)


@pytest.mark.parametrize("address", ["auto", "192.0.2.1:6379", "head:6379", "127.0.0.1:6379"])
def test_the_cluster_that_is_joined_already_is_used_and_left_running(ray, address):
    cluster.Cluster(print, address, {}).close()
    assert (ray.put.called, ray.init.called, ray.shutdown.called) == (True, False, False)


@pytest.mark.parametrize("address", ["192.0.2.2:6379", "head:6380", "ray://head:10001", "local"])
def test_no_data_goes_to_another_cluster_than_the_one_named(ray, address):
    with pytest.raises(SettingError, match=r"has joined the Ray cluster at 192\.0\.2\.1:6379"):
        cluster.Cluster(print, address, {})
    assert not ray.put.called
