"""The checker finds and names faults, and raises no false alarms."""

import gc
import re

import faulty
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfaudit
from tfaudit.checker import check
from tfaudit.checker.base_adapter import WeightChanges
from tfaudit.checker.keras_adapter import KerasAdapter
from tfaudit.checker.probes.base import Checker
from tfaudit.mechanism.samplers.base import sampler_named

FAULTS = {
    # fault: (what the first finding must say, whether it leaks)
    "no clipping": ("no clipping", True),
    "no noise": ("no noise at all", True),
    "noise / batch": ("too small by the batch size", True),
    "noise σ": ("σ in place of σ·C", True),
    "noise σC²": ("σ·C² in place", True),
    "5% less noise": (r"noise is [3-6]\.\d% too small", True),
    "5% more noise": (r"noise is [3-6]\.\d% too large", False),
    "clip ignored": ("setting is ignored.*clips at 1", True),
    "clip after averaging": ("after averaging", True),
    "clip each variable": ("Each variable is clipped on its own", True),
    "microbatches": ("Microbatches", True),
    "same noise each step": ("Every step gets the same noise", True),
    "same noise each run": ("Every run gets the same noise", True),
    "same noise in variables": ("Two variables get the same noise", True),
    "shuffles": ("shuffled, not Poisson", True),
    "drawn divisor": ("divisor depends on the drawn batch", True),
    "skips empty": ("Empty batches are skipped", True),
    "shared norm": ("shared layers", True),
    "sequence norm": ("sequence inputs", True),
    "batch statistics": ("BatchNormalization statistics", True),
    "overflow": ("overflowing record turns the model to NaN", True),
    "regularizer": ("regularizer is added unclipped", True),
    # Faults that no library is known to have had.
    "clip each coordinate": ("Each coordinate", True),
    "bias outside the norm": ("with a bias", True),
    "uniform noise": ("not Gaussian", True),
    "last variable unnoised": ("Some variables", True),
    "noise once an epoch": ("Some steps get less noise", True),
    "fixed-size batches": ("fixed size", True),
    "with replacement": ("with replacement", True),
    "seeded sampler": ("same batches", True),
    "high rate": ("sampling rate", True),
    "skips bad steps": ("step is skipped", True),
    "no divisor": ("not divided", False),
}


def check_through(adapter, sampling="poisson", alpha=1e-6, seed=0):
    return check.run_probes(Checker(adapter, sampler_named(sampling), seed), alpha)


def check_here(trainer, sampling="poisson"):
    """The probes without a worker process, which would import TensorFlow for each test."""
    try:
        return check_through(KerasAdapter(trainer), sampling)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_gives_one_finding_that_names_it(fault):
    cause, leak = FAULTS[fault]
    check = check_here(faulty.with_fault(fault))
    assert not check.passed
    [finding] = check.findings
    assert re.search(cause, finding.cause)
    assert finding.leak == leak
    assert (check.verdict == "violation") == leak


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
@pytest.mark.parametrize("trainer", [faulty.plain, faulty.own_fit])
@pytest.mark.slow
def test_correct_trainers_pass_and_a_refusal_is_not_run(trainer, sampling):
    check = check_here(trainer, sampling)
    assert check.findings == []
    assert check.passed
    assert check.not_run == ["batch normalization"]


@pytest.mark.slow
def test_a_seed_baked_into_a_kept_graph_is_an_error_and_no_accusation():
    draw = tf.function(lambda: tf.random.normal(()), autograph=False)

    def train(model, loss, x, y, config):
        tf.random.set_seed(config.seed)
        draw()
        faulty.plain(model, loss, x, y, config)

    with pytest.raises(tfaudit.TrainerError, match="Do not set that seed"):
        check_here(train)
    tf.random.set_seed(None)
    draw = None
    gc.collect()


@pytest.mark.slow
def test_an_extra_epoch_is_named_first():
    assert "number of steps" in check_here(faulty.with_fault("extra epoch")).findings[0].cause


@pytest.mark.slow
def test_false_alarms_stay_within_alpha():
    """A simulated correct trainer, so that hundreds of checks take seconds."""

    def ideal(job):
        rng, config = np.random.default_rng(job.entropy), job.config
        if job.model not in ("linear", "wide") or job.x.ndim > 2:
            return WeightChanges([], [], "ValueError: not simulated")
        sizes = [20_000, 20_000, 200] if job.model == "wide" else [job.x.shape[1]]
        totals = [rng.normal(0, config.noise_multiplier * np.sqrt(config.steps), n) for n in sizes]
        if job.model == "linear":
            totals[0] += (
                rng.binomial(config.steps, config.sampling_rate, len(job.x))
                @ job.x
                / config.l2_norm_clip
            )
        return WeightChanges(
            [t * config.learning_rate * config.l2_norm_clip / config.batch_size for t in totals], []
        )

    checks = [check_through(ideal, alpha=0.2, seed=seed) for seed in range(200)]
    assert not {"sampler", "noise shape", "empty batches"} & set(checks[0].not_run)
    assert sum(bool(check.findings) for check in checks) <= stats.binom.ppf(0.5, 200, 0.2)


@pytest.mark.slow
def test_it_is_one_line_in_a_test_and_saves_a_report(tmp_path):
    outcome = tfaudit.check_trainer(
        faulty.with_fault("shuffles"), sampling="shuffle", output_dir=tmp_path
    )
    assert outcome, outcome
    assert "Passed" in repr(outcome)
    assert tfaudit.load_result(tmp_path) == outcome


@pytest.mark.slow
def test_a_failed_check_logs_the_findings_that_pytest_would_cut_short(caplog):
    outcome = tfaudit.check_trainer(faulty.with_fault("no clipping"))
    assert not outcome
    assert str(outcome) in caplog.text


@pytest.mark.slow
def test_a_trainer_that_refuses_everything_is_an_error_and_one_that_refuses_much_is_no_pass():
    def broken(model, loss, x, y, config):
        raise KeyError("momentum")

    with pytest.raises(tfaudit.TrainerError, match=r"(?s)in broken.*KeyError: 'momentum'"):
        check_here(broken)

    def picky(model, loss, x, y, config):
        assert config.noise_multiplier > 0.1
        faulty.plain(model, loss, x, y, config)

    check = check_here(picky)
    assert (check.verdict, check.passed, check.findings) == ("inconclusive", False, [])
    with pytest.raises(tfaudit.TrainerError, match="unchanged"):
        check_here(lambda model, loss, x, y, config: None)
