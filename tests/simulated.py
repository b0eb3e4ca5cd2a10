"""Whole audits of mechanisms whose exact privacy is known, with no training."""

import numpy as np

import tfaudit
from tfaudit.attacks.base import AttackerView
from tfaudit.attacks.lottery import Lottery
from tfaudit.audits.pool import audit_pool
from tfaudit.audits.settings import Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.tasks.classification import Classification
from tfaudit.trials.jobs import FinishedJob, Observation, TrainingSetup
from tfaudit.trials.runner import Progress, TrialRunner
from tfaudit.trials.store import Store

# Full batches: a Gaussian mechanism that shifts by half a deviation, and meets its curve exactly.
CONFIG = tfaudit.DPConfig(noise_multiplier=2.0, batch_size=1000, epochs=1, records=1000)
CANDIDATES = 200


def threat_model(pool, seed, claim, store=None, config=CONFIG, **settings):
    x, y = np.zeros((config.size, 1), "f4"), np.zeros(config.size, int)
    runner = TrialRunner(
        pool, store or Store(None, {}), seed, Progress(), own_trainer="trainer" in settings
    )
    setup = TrainingSetup(x, y, Classification(2), build_model=lambda: None)
    view = AttackerView(x, y, (0, 1))
    return ThreatModel(view, setup, runner, config, Settings(**settings), True, claim)


def with_settings(result, threat):
    stated = {key: getattr(threat.settings, key) for key in ("alpha", "delta", "claims")}
    return type(result)(**vars(result) | {"settings": stated})


def lottery(members=20, room=30, copies=1, crowd=None):
    """Each input is a candidate under the first label alone, so each has a logit of its own."""
    inputs, slots = np.zeros((CANDIDATES + 1, 1), "f4"), np.arange(room * copies).reshape(room, -1)
    return Lottery(inputs, 2, 2 * np.arange(CANDIDATES), slots, members, 1e4, copies, crowd)


class Mechanism:
    """`release(rng, copies of each input under each label)` gives each input's first logit."""

    size = 1

    def __init__(self, release):
        self.release = release

    def observe(self, rng, deal):
        counts = np.zeros((CANDIDATES + 1, 2), int)
        if deal is not None:
            np.add.at(counts, (deal.rows, deal.y), 1)
        first = self.release(rng, counts) / 100
        return Observation(np.stack([first, 0 * first], 1), 0.5)

    def run(self, jobs):
        for job in jobs:
            yield job, FinishedJob(list(map(self.observe, job.rngs(), job.dealt())), 1e-6, "none")

    def close(self):
        pass


def audit(pool, seed, claim, plan=None, **settings):
    threat = threat_model(pool, seed, claim, **settings)
    return with_settings(audit_pool(plan or lottery(), threat), threat)
