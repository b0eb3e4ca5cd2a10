"""The whole paired procedure, on simulated mechanisms whose exact ε is known."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats
from simulated import threat_model, with_settings

import tfaudit
from tfaudit.attacks.base import Candidate
from tfaudit.audits import paired, power, repeats
from tfaudit.audits.paired import PairedAudit
from tfaudit.audits.verdicts import ACCUSING
from tfaudit.bounds import curves
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, FinishedJob, Observation, Query, Start
from tfaudit.trials.store import Store

ALPHA, REPEATS = 0.3, 30
CONFIG = tfaudit.DPConfig(noise_multiplier=2.0, batch_size=100, epochs=1, records=100)

# From the number of poison records to what the attack sees, and the ε of one record.
MECHANISMS = {
    "no signal": (lambda rng, k: rng.normal(), 0.0),
    "gaussian": (lambda rng, k: k + rng.normal(0, 2), curves.gaussian_epsilon(0.5, 1e-5)),
    # Tight at every size, which is the hardest case for the choice among sizes.
    "randomised response": (
        lambda rng, k: (rng.random(4) < special.expit(0.4 * np.sign(k - 0.5 - np.arange(4)))).sum(),
        0.4,
    ),
    "nan as a signal": (
        lambda rng, k: np.nan if rng.random() < 0.6 / 3**k else 0.0,
        math.log(3),
    ),
}


class Simulation:
    size = 1

    def __init__(self, mechanism):
        self.mechanism, self.seen = mechanism, []

    def run(self, jobs):
        for job in jobs:
            self.seen += [(*job.entropy, trial) for trial in job.trials]
            poisons = int((~job.arm.change.absent).sum())
            # Three features of pure noise give the fitted score something to overfit.
            found = [
                Observation(np.array([[self.mechanism(r, poisons)]]), 0, None, r.normal(size=3))
                for r in job.rngs()
            ]
            yield job, FinishedJob(found, 1e-6, "simulated")


@pytest.fixture(autouse=True)
def without_the_slow_curve(monkeypatch):
    monkeypatch.setattr(curves, "noise_at_most", lambda *_: math.inf)
    monkeypatch.setattr(power, "_NOISE_SHARES", np.zeros(1))
    monkeypatch.setattr(power, "_control_signal", lambda *_: None)


def audit(pool, seed, claim, store=None, fit=True, **settings):
    poison = Change(np.arange(4), np.zeros((4, 1)), np.zeros(4, int))
    candidates = [Candidate(poison, poison.y, Query(np.zeros((1, 1))), np.ravel, {})] * 3
    usual = {"trials": 200, "calibration_trials": 30, "poison_size": (1, 2, 4), "alpha": ALPHA}
    threat = threat_model(
        pool, seed, claim, store, CONFIG, **usual | {"claims": "epsilon"} | settings
    )

    def make_arm(name, candidate, change):
        return Arm(name, CONFIG, Start(), change, candidate.query)

    return with_settings(PairedAudit(threat, candidates, make_arm, fit).run()[0], threat)


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.slow
def test_the_bound_exceeds_the_truth_in_at_most_alpha_of_repeats(name):
    mechanism, truth = MECHANISMS[name]
    bounds = np.array(
        [audit(Simulation(mechanism), seed, truth).epsilon_lower for seed in range(REPEATS)]
    )
    assert np.mean(bounds > truth) <= ALPHA
    assert np.median(bounds) >= truth / 4


@pytest.mark.parametrize("name", ["gaussian", "randomised response"])
@pytest.mark.slow
def test_stopping_early_and_asking_for_more_cost_nothing(name):
    mechanism, truth = MECHANISMS[name]
    accused, claims = [], "mechanism" if name == "gaussian" else "epsilon"
    for seed in range(REPEATS):
        store = Store(None, {})
        results = [
            audit(Simulation(mechanism), seed, truth, store, trials=n, claims=claims)
            for n in (80, 160)
        ]
        accused.append(any(result.verdict in ACCUSING for result in results))
    assert np.mean(accused) <= ALPHA


def test_a_plain_violation_stops_early_and_no_trial_is_used_twice():
    pool = Simulation(lambda rng, k: k + rng.normal(0, 0.01))
    result = audit(pool, 0, 1.0, trials=5000, stop_early=True, fit=False)
    assert result.verdict == "violation"
    assert result.evidence["trials_with"] < 80
    assert result.evidence["at_ceiling"]
    assert result.epsilon_lower == result.epsilon_ceiling
    assert len(pool.seen) == len(set(pool.seen))


def test_more_trials_reuse_the_old_ones_and_raise_the_bound():
    store, mechanism = Store(None, {}), MECHANISMS["gaussian"][0]
    first, pool = audit(Simulation(mechanism), 0, 9, store, alpha=0.05), Simulation(mechanism)
    more = audit(pool, 0, 9, store, trials=2000, alpha=0.05)
    assert len(pool.seen) == 2 * 1800
    assert more.scores_with[:200] == first.scores_with
    assert more.evidence["growth"][: len(first.evidence["growth"])] == first.evidence["growth"]
    assert more.epsilon_lower > first.epsilon_lower


class Copies:
    """Eight workers, of which the generator `noise(worker, calls so far, seed)` is at fault."""

    size = 8

    def __init__(self, noise, mechanism=lambda rng, k: rng.normal(k / 2), salt=0):
        self.noise, self.mechanism, self.salt = noise, mechanism, salt
        self.calls = [itertools.count() for _ in range(self.size)]
        self.workers = itertools.cycle(range(self.size))

    def run(self, jobs):
        for job, worker in zip(jobs, self.workers, strict=False):
            poisons, found = int((~job.arm.change.absent).sum()), []
            for rng in job.rngs():
                seed = self.noise(worker, next(self.calls[worker]), rng.integers(2**62))
                value = self.mechanism(np.random.default_rng([self.salt, seed]), poisons)
                found.append(Observation(np.array([[value]], float), 0, digest=hash(value)))
            yield job, FinishedJob(found, 1e-6, "simulated")


SEEDS = {
    "its own": lambda worker, calls, own: own,
    "copied into each worker": lambda worker, calls, own: calls,
    "copied again as workers restart": lambda worker, calls, own: calls % 20,
    "the process id": lambda worker, calls, own: worker,
    "the clock": lambda worker, calls, own: 1000 * worker + calls // 12,
}
ONE_SIZE = {"fit": False, "poison_size": 1, "calibration_trials": 8, "trials": 200}


def limits_hold(seeds):
    """Whether a mechanism that shows nothing gets a bound above 0 in at most α of repeats."""
    rounds, pools = 60, (Copies(SEEDS[seeds], lambda rng, k: rng.normal(), s) for s in range(60))
    results = (audit(pool, seed, 0, delta=0, **ONE_SIZE) for seed, pool in enumerate(pools))
    return sum(r.epsilon_lower > 0 for r in results) <= stats.binom.ppf(0.99, rounds, ALPHA)


def threshold_chosen_on_counted_trials(monkeypatch):
    kept = PairedAudit._kept

    def peeking(self, choice):
        test = kept(self, choice)
        tables = self.runner.observe(self._requests("counted", 0, 1, self.trials))
        self.runner._counted.clear()  # Or they would count as repeats of themselves.
        sides = [table[:, 0] for table in tables]
        cuts = np.concatenate(sides)
        gaps = np.subtract(*((side > cuts[:, None]).sum(1) for side in sides))
        best = np.abs(gaps).argmax()
        sign = np.sign(gaps[best])
        scorer = test.scorer._replace(weights=test.scorer.weights * sign)
        return test._replace(candidate=0, scorer=scorer, threshold=cuts[best] * sign)

    monkeypatch.setattr(PairedAudit, "_kept", peeking)


def some_errors_overlooked(monkeypatch):
    tally, rng = paired._tally, np.random.default_rng(0)

    def overlooking(*flags):
        found = tally(*flags)
        return found._replace(wrong=found.wrong * (rng.random() > 0.3))

    monkeypatch.setattr(paired, "_tally", overlooking)


def repeats_counted(monkeypatch):
    monkeypatch.setattr(repeats, "_by_chance", lambda *_: True)


@pytest.mark.parametrize("seeds", ["its own", "copied into each worker", "the process id"])
@pytest.mark.slow
def test_the_real_procedure_keeps_its_level(seeds):
    assert limits_hold(seeds)


@pytest.mark.parametrize(
    ("fault", "seeds"),
    [
        (threshold_chosen_on_counted_trials, "its own"),
        (some_errors_overlooked, "its own"),
        (repeats_counted, "the process id"),
    ],
)
@pytest.mark.slow
def test_an_unsound_variant_fails_the_same_check(monkeypatch, fault, seeds):
    fault(monkeypatch)
    assert not limits_hold(seeds)


@pytest.mark.parametrize("seeds", list(SEEDS)[1:])
def test_trials_that_repeat_each_other_win_nothing(seeds):
    result = audit(Copies(SEEDS[seeds], lambda rng, k: rng.normal(9 * k)), 0, 9, **ONE_SIZE)
    distinct = len({*result.scores_with, *result.scores_without})
    assert result.evidence["repeated_models"] >= 0.95 * (400 - distinct) > 100
    assert result.epsilon_lower <= math.log(distinct)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(
    "mechanism",
    [
        lambda rng, k: k,
        lambda rng, k: k ^ (rng.random() < 0.05),
        lambda rng, k: round(rng.normal(12 * k, 4)),
        lambda rng, k: rng.normal(3) if k else 0,
        lambda rng, k: np.nan if k else rng.normal(),
    ],
)
def test_a_deterministic_or_discrete_trainer_is_caught(mechanism):
    for seed in range(5):
        result = audit(Copies(SEEDS["its own"], mechanism), seed, 1, **ONE_SIZE)
        assert result.verdict == "violation"
        assert result.evidence["trials_with"] < 100
        whole = audit(Copies(SEEDS["its own"], mechanism), seed, 1, stop_early=False, **ONE_SIZE)
        assert whole.evidence["repeated_models"] < 100


@pytest.mark.slow
def test_a_real_trainer_that_repeats_itself_is_named(digits):
    calls = []

    def train(x, y, config):
        calls.append(None)
        weights = np.random.default_rng(len(calls) % 25).normal(size=(64, 2))
        return lambda inputs: inputs.reshape(-1, 64) @ weights

    options = {"trials": 60, "calibration_trials": 2, "poison_size": 1, "workers": 1}
    poison = tfaudit.ClipBKD(tune=False)
    result = tfaudit.audit(None, digits, None, CONFIG, trainer=train, poison=poison, **options)
    assert result.evidence["repeated_models"] >= 70
    assert "repeated others bit for bit" in " ".join(str(result).split())
    assert "The band must not" not in result.html()
