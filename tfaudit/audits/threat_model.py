"""Holds an attack to the threat model: the start that it knows, and its access to a model."""

import dataclasses

import numpy as np

from tfaudit.attacks.base import AttackContext, AttackerView
from tfaudit.audits.settings import Settings
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, Query, Start, TrainingSetup
from tfaudit.trials.runner import Request, TrialRunner


@dataclasses.dataclass
class ThreatModel:
    """What an attack gets in one audit. Every design makes its arms here."""

    view: AttackerView
    setup: TrainingSetup
    runner: TrialRunner
    config: DPConfig
    settings: Settings
    may_show: bool  # Whether a result may hold what the records can be read from.

    @property
    def plain_start(self) -> Start:
        init = self.settings.init
        return Start(init in ("random", "known"), self.settings.init_scale, known=init != "random")

    def context(self, start: Start) -> AttackContext:
        rng = np.random.default_rng([self.settings.seed, *b"attack"])
        size = max(self.settings.poison_size, default=1)
        return AttackContext(self.settings.neighbours, rng, self._clean_logits, size, start)

    def arm(self, name: str, start: Start, change: Change, query: Query) -> Arm:
        if self.settings.access == "outputs":
            query = Query(query.queries)
        if self.setup.x is not self.view.x:  # The engine trains on frozen layers' features.
            change = dataclasses.replace(change, x=self.view.embed(change.x))
            query = query._replace(queries=self.view.embed(query.queries))
        return Arm(name, self.config, start, change, query)

    def _clean_logits(self, inputs: np.ndarray) -> np.ndarray:
        arm = self.arm("pilot", self.plain_start, Change.none(inputs), Query(inputs))
        [table] = self.runner.observe([Request(arm, 1, lambda seen: seen.logits.ravel())])
        return table.reshape(len(inputs), -1)
