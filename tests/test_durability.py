"""Audits survive being killed, a full disk and a lost node, and never mix."""

import os
import pathlib
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import array_trainer
import numpy as np
import psutil
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.errors import StorageError
from tfaudit.trials.digests import fingerprint
from tfaudit.trials.functions import FileFunction
from tfaudit.trials.store import Store

SLOW_TRAINER = """
import os, time
import numpy as np

def train(x, y, config):
    with open("calls", "a") as stream:
        print(os.getpid(), file=stream)
    time.sleep(0.02)
    weights = x.reshape(len(x), -1).T @ np.eye(2)[y] + np.random.normal(0, 3, (64, 2))
    return lambda inputs: inputs.reshape(len(inputs), -1) @ weights
"""
SCRIPT = """
import signal, sys, tfaudit
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
data = tfaudit.load_data("digits", classes=(3, 8))
report = tfaudit.audit(None, data.x, data.y, tfaudit.DPConfig(), trainer="slow.py:train",
                       trials=150, calibration_trials=10, stop_early=False, output_dir=sys.argv[1])
sys.exit(report.interrupted)
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_killed_at_random_moments_it_resumes_to_the_same_models(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TRAINER)
    calls, rng = tmp_path / "calls", np.random.default_rng(0)

    def start(folder):
        calls.write_text("")
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT, folder], cwd=tmp_path, stderr=subprocess.DEVNULL
        )

    assert start("calm").wait() == 0
    total = len(calls.read_text().split())
    for how in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process, moment = start("rough"), rng.integers(60, 130)
        wait_for(lambda moment=moment: len(calls.read_text().split()) >= moment)
        process.send_signal(how)
        assert process.wait() != 0
        workers = [
            psutil.Process(pid)
            for pid in set(map(int, calls.read_text().split()))
            if psutil.pid_exists(pid)
        ]
        wait_for(
            lambda workers=workers: (
                not any(w.is_running() and w.status() != "zombie" for w in workers)
            )
        )
    assert start("rough").wait() == 0
    assert len(calls.read_text().split()) < total - 100
    rough, calm = (tfaudit.load_result(tmp_path / name) for name in ("rough", "calm"))
    for name in ("scores_with", "scores_without", "models_trained"):
        assert getattr(rough, name) == getattr(calm, name)
    # Only the few models that a kill cut off count against the attack.
    assert calm.evidence.forfeited_models == 0 < rough.evidence.forfeited_models <= 30
    assert calm.epsilon_lower / 2 < rough.epsilon_lower <= calm.epsilon_lower


HELD_TRAINER = """
import pathlib, time
import array_trainer

def train(x, y, config):
    with open("calls", "a") as stream:
        stream.write(".")
    while pathlib.Path("calls").stat().st_size >= 12 and pathlib.Path("hold").exists():
        time.sleep(0.01)
    return array_trainer.logistic_regression(x, y, config)
"""


@pytest.mark.slow
def test_a_first_ctrl_c_gives_a_report_and_a_second_stops_at_once(tmp_path):
    shutil.copy(array_trainer.__file__, tmp_path)
    (tmp_path / "held.py").write_text(HELD_TRAINER)
    calls, hold, result = (tmp_path / name for name in ("calls", "hold", "out/result.json"))
    flags = "--model=none --trainer=held.py:train --epochs=1 --workers=1 --output_dir=out"

    def interrupted_in_training():
        calls.write_text("")
        hold.touch()
        process = subprocess.Popen(
            [sys.executable, "-m", "tfaudit.run", *flags.split()],
            cwd=tmp_path,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        )
        wait_for(lambda: calls.stat().st_size >= 12)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: the workers get it too.
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        return process

    process = interrupted_in_training()
    os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(30), result.exists()) == (130, False)

    process = interrupted_in_training()
    hold.unlink()
    assert process.wait(60) == 130
    report = tfaudit.load_result(result.parent)
    assert (report.kind, report.interrupted) == ("pool", True)
    assert report.models_trained > report.models_reused > 0
    assert report.evidence["forfeited_models"] > 0  # Those that the second press cut off.


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(quick_audit, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (45_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="Finished trials are kept"):
            quick_audit(trials=200, output_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with sqlite3.connect(tmp_path / "trials.sqlite") as store:
        assert store.execute("SELECT count(*) FROM trials").fetchone()[0] > 20
    assert (
        quick_audit(trials=200, output_dir=tmp_path).scores_with
        == quick_audit(trials=200).scores_with
    )


@pytest.mark.slow
def test_a_folder_with_another_audit_is_refused_with_the_difference(digits, tmp_path):
    def audit(
        x=digits.x,
        noise=0.5,
        trainer=array_trainer.logistic_regression,
        folder=tmp_path,
        **settings,
    ):
        config = tfaudit.DPConfig(1.0, noise, 50, 1)
        return tfaudit.audit(
            None, x, digits.y, config, trainer=trainer, trials=4, output_dir=folder, **settings
        )

    audit()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    changes = {
        "noise_multiplier was 0.5 and is now 0.6": {"noise": 0.6},
        "seed was 0 and is now 1": {"seed": 1},
        "data's digest": {"x": digits.x[::-1]},
        "trainer's digest": {
            "trainer": lambda x, y, config: array_trainer.logistic_regression(x, y, config)
        },
    }
    for message, change in changes.items():
        with pytest.raises(SettingError, match=message):
            audit(**change)
    with pytest.raises(StorageError, match="something else"):
        tfaudit.audit_scores([1], [0], output_dir=tmp_path)
    holder = Store(tmp_path / "busy", {})
    with pytest.raises(StorageError, match="Another audit is running"):
        audit(folder=tmp_path / "busy")
    holder.close()
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_changed_constant_or_helper_counts_as_other_code(tmp_path):
    import tensorflow as tf

    def trainer(scale):
        return lambda x: x * scale

    assert fingerprint(trainer(1)) == fingerprint(trainer(1)) != fingerprint(trainer(2))
    assert len({fingerprint(tf.function(trainer(scale))) for scale in (1, 1, 2)}) == 2
    (tmp_path / "mine").mkdir()
    (tmp_path / "train.py").write_text("from mine import helper\ntrain = helper.train")
    digests = set()
    for scale in (1, 2):
        (tmp_path / "mine/helper.py").write_text(f"def train(): return {scale}")
        digests.add(fingerprint(FileFunction.parse(f"{tmp_path}/train.py:train")))
    assert len(digests) == 2


def test_a_newer_format_is_refused(tmp_path):
    with sqlite3.connect(tmp_path / "trials.sqlite") as store:
        store.execute("PRAGMA user_version = 3")
    with pytest.raises(StorageError, match="format 3"):
        Store(tmp_path, {})
    (tmp_path / "result.json").write_text('{"format_version": 2}')
    with pytest.raises(StorageError, match="format 2"):
        tfaudit.load_result(tmp_path)


@pytest.mark.slow
def test_a_ray_run_that_loses_a_node_gives_the_local_result(tmp_path):
    pytest.importorskip("ray", reason="The ray extra is not installed.")
    # In a process of its own, since Ray reads its settings on import.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script = pathlib.Path(__file__).with_name("two_nodes.py")
    subprocess.run(
        [sys.executable, script, tmp_path], env=os.environ | quiet, check=True, timeout=400
    )
    on_ray, local = (tfaudit.load_result(tmp_path / name) for name in ("ray", "local"))
    assert (tmp_path / "killed").exists()
    np.testing.assert_allclose(on_ray.scores_with, local.scores_with, atol=1e-3)
    assert on_ray.models_trained == local.models_trained
    assert on_ray.epsilon_lower == pytest.approx(local.epsilon_lower, abs=0.02)
    pools = [tfaudit.load_result(tmp_path / name) for name in ("ray-pool", "local-pool")]
    assert (pools[0].kind, pools[0].evidence["models"]) == ("pool", 20)
    assert pools[0].scores_with == pools[1].scores_with
    assert pools[0].epsilon_lower == pools[1].epsilon_lower
    for key in ("guesses", "correct", "trade_off", "growth"):
        assert pools[0].evidence[key] == pools[1].evidence[key]


def test_a_wrong_ray_address_is_refused_at_once(quick_audit):
    pytest.importorskip("ray", reason="The ray extra is not installed.")
    import socket

    with socket.socket() as unused:  # Bound by us, and not listening.
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SettingError, match="No Ray cluster answers"):
            quick_audit(ray_address=f"127.0.0.1:{unused.getsockname()[1]}")
