"""The default audit on real training: its strength, its size, and the faults that it catches."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
from array_trainer import logistic_regression

import tfaudit
from tfaudit.audits import verdicts
from tfaudit.audits.verdicts import Doubt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ten_digits():
    return tfaudit.load_data("digits")


def altered(x, y, config, noise=1.0, seed=None, deaf=False):
    multiplier = 1.2 if deaf else noise * config.noise_multiplier
    seed = config.seed if seed is None else seed
    return logistic_regression(
        x, y, dataclasses.replace(config, noise_multiplier=multiplier, seed=seed)
    )


def audit_arrays(data, settings=(), **faults):
    settings = {"epochs": 4, "trials": 60, "workers": 1, **dict(settings)}
    return tfaudit.audit(None, data, trainer=functools.partial(altered, **faults), **settings)


def test_the_default_is_strong_and_leaves_the_training_representative(ten_digits):
    result = tfaudit.audit("lr", ten_digits, trials=150)
    assert result.passed
    assert 1.7 < result.epsilon_lower < 3.83  # The most that a final model can show.
    assert 0.7 < result.scrutiny.signal < 0.85  # An ideal canary gives 0.845.
    assert result.scrutiny.noise_caught >= 0.6
    assert result.evidence.records_displaced <= len(ten_digits.x) / 5
    assert abs(result.accuracy - result.evidence.clean_accuracy) < 0.05


@pytest.mark.parametrize(
    ("noise", "verdict", "most"),
    [(1, "no violation found", 60), (0.5, "not as claimed", 40), (0, "violation", 20)],
)
def test_too_little_noise_is_caught_soon(ten_digits, noise, verdict, most):
    result = audit_arrays(ten_digits, noise=noise)
    assert result.verdict == verdict
    assert result.evidence.models <= most


def test_a_fixed_seed_is_no_pass(ten_digits):
    result = audit_arrays(ten_digits, seed=0)
    assert not result.passed
    assert verdicts.doubt_about(result) is Doubt.SHARED_RANDOMNESS


def test_a_trainer_that_ignores_the_configs_noise_is_told_so(ten_digits):
    result = audit_arrays(ten_digits, deaf=True)
    assert verdicts.doubt_about(result) is Doubt.UNMOVED_CONTROLS
    assert "config.noise_multiplier" in str(result)


def test_asking_for_fewer_trials_does_not_undo_a_verdict(ten_digits, tmp_path):
    first = audit_arrays(ten_digits, {"output_dir": tmp_path}, noise=0.5)
    again = audit_arrays(
        ten_digits, {"output_dir": tmp_path, "reuse": True, "trials": 5}, noise=0.5
    )
    assert first.verdict == again.verdict == "not as claimed"


def table(features, records=1000):
    x = np.random.default_rng(0).normal(size=(records, features)).astype("f4")
    return x, (x[:, 0] > 0).astype(int)


def test_no_noise_on_a_small_table_is_no_pass_under_an_epsilon_claim():
    x, y = table(30, 2000)
    trainer = functools.partial(altered, noise=0)
    result = tfaudit.audit(None, x, y, trainer=trainer, claims="epsilon", trials=150, workers=1)
    assert not result.passed


@pytest.mark.parametrize("scaler", ["Rescaling", "Normalization"])
def test_scaling_inside_the_model_costs_no_signal(ten_digits, scaler):
    """Nor does a column of timestamps overflow."""
    spread = np.full(64, 255.0) if scaler == "Rescaling" else np.geomspace(1e-2, 1e8, 64)
    raw = (ten_digits.x.reshape(-1, 64) + 1) * spread

    def build():
        front = keras.layers.Normalization(mean=spread, variance=spread**2)
        front = keras.layers.Rescaling(1 / 255, -1) if scaler == "Rescaling" else front
        return keras.Sequential([keras.Input((64,)), front, keras.layers.Dense(10)])

    assert tfaudit.audit(build, raw, ten_digits.y, trials=60).scrutiny.signal > 0.7


def test_a_column_of_timestamps_is_no_error():
    x, y = table(30)
    x[:, 1] = 1.7e9 + 1e6 * x[:, 1]
    result = tfaudit.audit("lr", x, y, epochs=1, trials=3)
    assert result.evidence.models == 3


@pytest.mark.parametrize(("features", "kind"), [(10, "paired"), (40, "pool")])
def test_a_narrow_table_gets_the_paired_audit_with_few_models(features, kind):
    result = tfaudit.audit("lr", *table(features), epochs=1, trials=10)
    assert result.kind == kind
    assert result.models_trained < 50
