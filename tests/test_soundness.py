"""The whole paired procedure, on simulated mechanisms whose exact ε is known."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

import tfaudit
from tfaudit.attacks.base import Candidate
from tfaudit.audits import planning, repeats
from tfaudit.audits.paired import PairedAudit
from tfaudit.audits.settings import Settings
from tfaudit.bounds import curves, lower
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, FinishedJob, Observation, Query, Start
from tfaudit.trials.runner import Progress, TrialRunner
from tfaudit.trials.store import Store

ALPHA, REPEATS = 0.3, 50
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


def audit(pool, seed, claim, store=None, fit=True, **settings):
    poison = Change(np.arange(4), np.zeros((4, 1)), np.zeros(4, int))
    candidates = [Candidate(poison, poison.y, Query(np.zeros((1, 1))), np.ravel, {})] * 3
    settings = Settings(
        **{
            "trials": 200,
            "calibration_trials": 30,
            "poison_size": (1, 2, 4),
            "alpha": ALPHA,
            **settings,
        }
    )
    runner = TrialRunner(pool, store or Store(None, {}), seed, Progress())

    def make_arm(name, candidate, change):
        return Arm(name, CONFIG, Start(), change, candidate.query)

    return PairedAudit(runner, candidates, make_arm, CONFIG, settings, claim, fit).run()[0]


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.slow
def test_the_bound_exceeds_the_truth_in_at_most_alpha_of_repeats(name):
    mechanism, truth = MECHANISMS[name]
    bounds = np.array(
        [audit(Simulation(mechanism), seed, truth).epsilon_lower for seed in range(REPEATS)]
    )
    assert np.mean(bounds > truth) <= ALPHA
    assert np.median(bounds) >= truth / 4


@pytest.mark.parametrize("name", ["no signal", "randomised response"])
@pytest.mark.slow
def test_stopping_early_and_asking_for_more_are_paid_for(name):
    mechanism, truth = MECHANISMS[name]
    accused = []
    for seed in range(REPEATS):
        store = Store(None, {})
        results = [
            audit(Simulation(mechanism), seed, truth, store, trials=n, stop_early=True)
            for n in (160, 320)
        ]
        accused.append(any(result.verdict == "violation" for result in results))
    assert np.mean(accused) <= ALPHA


def test_a_plain_violation_stops_early_and_no_trial_is_used_twice():
    pool = Simulation(lambda rng, k: k + rng.normal(0, 0.01))
    result = audit(pool, 0, 1.0, trials=5000, stop_early=True, fit=False)
    assert result.verdict == "violation"
    assert result.evidence["trials_with"] < 80
    assert result.evidence["at_ceiling"]
    assert result.epsilon_lower == result.epsilon_ceiling
    assert len(pool.seen) == len(set(pool.seen))


def test_more_trials_reuse_the_old_ones_and_cost_alpha():
    store, mechanism = Store(None, {}), MECHANISMS["gaussian"][0]
    first, pool = audit(Simulation(mechanism), 0, 9, store, alpha=0.05), Simulation(mechanism)
    more = audit(pool, 0, 9, store, trials=2000, alpha=0.05)
    assert len(pool.seen) == 2 * 1800
    assert more.scores_with[:200] == first.scores_with
    assert [look["alpha"] for look in more.evidence["looks"]] == [0.05, 0.05**2 / 8]
    assert more.epsilon_lower >= first.epsilon_lower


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
    """Whether each confidence limit misses its true rate in at most α/2 of repeats.

    ε rests on two limits and so errs far less often than α: it would hide a doubled α.
    """
    misses, rounds = 0, 120
    for seed in range(rounds):
        result = audit(Copies(SEEDS[seeds], salt=seed), seed, 9, **ONE_SIZE)
        counts = lower.Counts(*(result.evidence[name] for name in lower.Counts._fields))
        assert result.epsilon_lower == counts.epsilon(1e-5, 1)
        with_, without = special.ndtr(np.array([0.5, 0]) - result.evidence["threshold"])
        rates = counts.rates()
        misses += int(rates.at_least_with > with_) + int(rates.at_most_without < without)
    return misses <= stats.binom.ppf(0.99, 2 * rounds, ALPHA / 2)


def threshold_chosen_on_counted_trials(monkeypatch):
    kept = PairedAudit._kept

    def peeking(self, choice):
        test = kept(self, choice)
        sides = self._scores(test, self.settings.trials)[:2]
        cuts = np.concatenate(sides)
        hits = [(side > cuts[:, None]).sum(1) for side in sides]
        rates = lower.Counts(hits[0], len(sides[0]), hits[1], len(sides[1]), ALPHA).rates()
        return test._replace(threshold=cuts[lower.epsilon_from_rates(rates, 1e-5, 1).argmax()])

    monkeypatch.setattr(PairedAudit, "_kept", peeking)


def doubled_alpha(monkeypatch):
    plan = planning.plan_looks
    monkeypatch.setattr(planning, "plan_looks", lambda n, alpha, **how: plan(n, 2 * alpha, **how))


def repeats_counted(monkeypatch):
    monkeypatch.setattr(repeats, "_by_chance", lambda *_: True)


@pytest.mark.parametrize("seeds", ["its own", "copied into each worker"])
@pytest.mark.slow
def test_the_real_procedure_keeps_its_confidence_limits(seeds):
    assert limits_hold(seeds)


@pytest.mark.parametrize(
    ("fault", "seeds"),
    [
        (threshold_chosen_on_counted_trials, "its own"),
        (doubled_alpha, "its own"),
        (repeats_counted, "copied into each worker"),
    ],
)
@pytest.mark.slow
def test_an_unsound_variant_fails_the_same_check(monkeypatch, fault, seeds):
    fault(monkeypatch)
    assert not limits_hold(seeds)


@pytest.mark.parametrize("seeds", list(SEEDS)[1:])
def test_trials_that_repeat_each_other_count_once(seeds):
    result = audit(Copies(SEEDS[seeds]), 0, 9, **ONE_SIZE)
    found = result.evidence
    assert found["trials_with"] <= len(set(result.scores_with)) < 150
    assert found["repeated_models"] == 400 - found["trials_with"] - found["trials_without"]
    assert result.epsilon_ceiling <= math.log(150)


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
def test_a_deterministic_or_discrete_trainer_is_caught_on_all_its_trials(mechanism):
    for seed in range(5):
        result = audit(Copies(SEEDS["its own"], mechanism), seed, 1, **ONE_SIZE)
        assert (result.verdict, result.evidence["repeated_models"]) == ("violation", 0)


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
    assert result.evidence["trials_with"] <= 25
    assert "repeated others bit for bit" in " ".join(str(result).split())
    assert "The band must not" not in result.html()
