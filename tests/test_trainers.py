"""Audits of users' trainers, in worker processes."""

import os
import sqlite3
import time

import array_trainer
import numpy as np
import psutil
import pytest

import tfaudit
from tfaudit import SettingError, TrainerError
from tfaudit.trials.pools import local

CONFIG = tfaudit.DPConfig(1.0, 0.5, 50, 3)


def audit_arrays(digits, trainer, **settings):
    settings = {"trials": 30, "calibration_trials": 10, "poison_size": 2, **settings}
    return tfaudit.audit(None, digits.x, digits.y, CONFIG, trainer=trainer, **settings)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not [
        p for p in psutil.Process().children(recursive=True) if "worker.py" in " ".join(p.cmdline())
    ]


@pytest.mark.slow
def test_a_trainer_that_takes_arrays_is_audited_repeatably_and_may_print(digits):
    def chatty(x, y, config):
        print("epoch 1\n" * 10_000)
        os.write(1, b"\x00\xff")
        return array_trainer.logistic_regression(x, y, config)

    first, second = audit_arrays(digits, chatty, workers=2), audit_arrays(digits, chatty, workers=1)
    assert 0 < first.epsilon_lower < first.epsilon_upper
    assert first.scores_with == second.scores_with


def test_a_generator_copied_into_the_workers_gives_no_two_trials_the_same_noise(digits):
    rng, legacy = np.random.default_rng(), np.random.RandomState()

    def train(x, y, config):
        drawn = rng.normal(), legacy.normal()
        return lambda inputs: np.tile(drawn, (len(inputs), 1))

    for column in (0, 1):
        poison = tfaudit.Poison(
            digits.x[0], 0, score=lambda logits, column=column: logits[0, column]
        )
        result = audit_arrays(digits, train, workers=2, poison=poison)
        assert len({*result.scores_with, *result.scores_without}) == 60


def test_what_is_spawned_from_a_copied_generator_differs_in_every_trial(digits, tmp_path):
    log = tmp_path / "log"
    root, parent = np.random.SeedSequence(1), np.random.default_rng(2)
    legacy = np.random.RandomState(3)
    legacy.normal()  # It draws two, and keeps one.

    def train(x, y, config):
        children = np.random.default_rng(root.spawn(1)[0]), parent.spawn(1)[0], legacy
        drawn = np.array([child.normal() for child in children])
        with log.open("a") as stream:
            print(*drawn, file=stream)
        return lambda inputs: np.tile(drawn[:2], (len(inputs), 1))

    audit_arrays(digits, train, workers=2)
    draws = np.loadtxt(log)
    assert len(np.unique(draws)) == draws.size > 200


def test_nan_is_evidence(digits):
    def overflows(x, y, config):
        return lambda inputs: np.full((len(inputs), 2), np.nan if np.abs(x).max() > 1 else 0.0)

    result = audit_arrays(digits, overflows, poison=tfaudit.ClipBKD(tune=False), poison_size=1)
    assert result.evidence["broken_models"] == 30
    assert result.epsilon_lower == result.epsilon_ceiling


def raises(x, y, config):
    print("about to fail")
    raise ZeroDivisionError("the rate is 0")


def sleeps_forever(x, y, config):
    time.sleep(1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (raises, r"(?s)in raises.*ZeroDivisionError: the rate is 0.*about to fail"),
        (sleeps_forever, r"(?s)did not finish a trial in 2 s.*in sleeps_forever"),
        (lambda x, y, config: os._exit(7), r"died \(exit status 7\)"),
        (lambda x, y, config: os.abort(), r"(?s)died \(SIGABRT\).*test_trainers.py"),
        (
            lambda x, y, config: lambda q: np.zeros((len(q), 5)),
            r"shape \(\d+, 5\).*Expected \(\d+, 2\)",
        ),
        (lambda x, y, config: None, "not a predict function"),
        (lambda x, y: None, r"cannot be called as train\(x, y, config\)"),
    ],
)
def test_a_failing_trainer_gives_a_clear_error(digits, trainer, message):
    with pytest.raises(TrainerError, match=message):
        audit_arrays(digits, trainer, trial_timeout=2)


@pytest.mark.slow
def test_a_crash_keeps_the_finished_trials_and_drops_none(digits, tmp_path):
    calls, broken = tmp_path / "calls", tmp_path / "broken"
    broken.touch()

    def flaky(x, y, config):
        with calls.open("a") as stream:
            stream.write(".")
        assert not broken.exists() or calls.stat().st_size < 130
        return array_trainer.logistic_regression(x, y, config)

    with pytest.raises(TrainerError, match="AssertionError"):
        audit_arrays(digits, flaky, output_dir=tmp_path / "out")
    with sqlite3.connect(tmp_path / "out/trials.sqlite") as store:
        [(kept,)] = store.execute("SELECT count(*) FROM trials")
        [(counted,)] = store.execute("SELECT count(*) FROM trials WHERE arm LIKE 'counted%'")
    broken.unlink()
    calls.unlink()
    resumed = audit_arrays(digits, flaky, output_dir=tmp_path / "out")
    rechecked = 3 + bool(counted)  # One of each phase. The crash may outrun all counted trials.
    assert (
        calls.stat().st_size - rechecked
        == resumed.models_trained - kept
        < resumed.models_trained - 60
    )
    assert (
        resumed.scores_with == audit_arrays(digits, array_trainer.logistic_regression).scores_with
    )


@pytest.mark.slow
def test_200_keras_trials_start_fresh_with_flat_memory(digits, tmp_path):
    log = tmp_path / "log"

    def build():
        import keras

        keras.utils.set_random_seed(0)  # This must not fix the trainer's noise.
        return keras.Sequential(
            [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
        )

    def train(model, loss, x, y, config):
        import keras
        import tensorflow as tf

        start, compiled = float(np.sum(model.get_weights()[0])), model.compiled
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss)
        model.train_on_batch(x, y)
        noise = float(tf.random.normal(())) + np.random.normal()  # noqa: NPY002
        with log.open("a") as stream:
            print(
                start,
                int(compiled),
                len(x),
                x.sum(),
                noise,
                os.getpid(),
                psutil.Process().memory_info().rss,
                file=stream,
            )
        x *= 2

    options = {
        "trials": 96,
        "calibration_trials": 4,
        "poison_size": 1,
        "neighbours": "flip",
        "workers": 1,
        "stop_early": False,
    }
    tfaudit.audit(
        build,
        digits.x,
        digits.y,
        CONFIG,
        trainer=train,
        poison=tfaudit.ClipBKD(tune=False),
        **options,
    )
    start, compiled, sizes, sums, noise, process, memory = np.loadtxt(log)[1:].T
    assert len(start) == len(set(noise)) == 200
    assert [len(set(column)) for column in (start, sizes, sums, process)] == [1] * 4
    assert not compiled.any()
    assert memory[-1] - memory[20] < 100e6


@pytest.mark.slow
def test_a_worker_that_grows_is_replaced():
    def setup():
        hoard = []
        return lambda job: hoard.append(np.ones(150_000_000, "uint8")) or os.getpid()

    pool = local.Workers(setup, 1)
    processes = [process for _, process in pool.run(range(1, 9))]
    pool.close()
    assert 1 < len(set(processes)) <= 3


def test_what_cannot_work_is_refused_before_training(digits):
    def regularized():
        import keras

        return keras.Sequential(
            [keras.layers.Flatten(), keras.layers.Dense(2, kernel_regularizer="l2")]
        )

    with pytest.raises(SettingError, match="has regularizers"):
        tfaudit.audit(regularized, digits.x, digits.y, CONFIG, trainer=raises)
    with pytest.raises(SettingError, match="no interpreter"):
        audit_arrays(digits, array_trainer.logistic_regression, python="/no/such/python")
    with pytest.raises(SettingError, match="top-level function"):
        audit_arrays(digits, lambda x, y, config: None, python="python3")
    with pytest.raises(SettingError, match="defines no trian"):
        audit_arrays(digits, f"{array_trainer.__file__}:trian")
    with pytest.raises(SettingError, match="neighbours=replace"):
        tfaudit.audit(
            None,
            digits.x,
            digits.y,
            tfaudit.DPConfig(batch_size=50, sampling="shuffle"),
            trainer=raises,
        )
