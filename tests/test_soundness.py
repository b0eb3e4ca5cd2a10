"""The whole paired procedure, on simulated mechanisms whose exact ε is known."""

import math

import numpy as np
import pytest
from scipy import special

import tfaudit
from tfaudit.auditor.paired import PairedAudit
from tfaudit.auditor.settings import Settings
from tfaudit.bounds import curves
from tfaudit.poisons.base import Candidate
from tfaudit.trials.jobs import Arm, Change, Done, Observation, Probe, Start
from tfaudit.trials.lab import Lab, Progress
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
            poisons = int((job.arm.change.y >= 0).sum())
            # Three features of pure noise give the fitted score something to overfit.
            found = [
                Observation(np.array([[self.mechanism(r, poisons)]]), 0, None, r.normal(size=3))
                for r in job.rngs()
            ]
            yield job, Done(found, 1e-6, "simulated")


@pytest.fixture(autouse=True)
def without_the_slow_curve(monkeypatch):
    monkeypatch.setattr(curves, "noise_at_most", lambda *_: math.inf)


def audit(pool, seed, claim, store=None, fit=True, **settings):
    poison = Change(np.arange(4), np.zeros((4, 1)), np.zeros(4, int))
    candidates = [Candidate(poison, poison.y, Probe(np.zeros((1, 1))), np.ravel, {})] * 3
    settings = Settings(
        **{
            "trials": 200,
            "calibration_trials": 30,
            "poison_size": (1, 2, 4),
            "alpha": ALPHA,
            **settings,
        }
    )
    lab = Lab(pool, store or Store(None, {}), seed, Progress())

    def make_arm(name, candidate, change):
        return Arm(name, CONFIG, Start(), change, candidate.probe)

    return PairedAudit(lab, candidates, make_arm, CONFIG, settings, claim, fit).run()[0]


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_bound_exceeds_the_truth_in_at_most_alpha_of_repeats(name):
    mechanism, truth = MECHANISMS[name]
    bounds = np.array(
        [audit(Simulation(mechanism), seed, truth).epsilon_lower for seed in range(REPEATS)]
    )
    assert np.mean(bounds > truth) <= ALPHA
    assert np.median(bounds) >= truth / 4


@pytest.mark.parametrize("name", ["no signal", "randomised response"])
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
