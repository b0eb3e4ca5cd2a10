"""Holds an attack to the threat model: the start that it knows, and its access to a model."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tfaudit.attacks.base import AttackContext, AttackerView
from tfaudit.audits.settings import Settings
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, Query, Start, TrainingSetup
from tfaudit.trials.runner import Request, TrialRunner


@dataclasses.dataclass
class ThreatModel:
    """What an attack gets in one audit. Every design makes its arms here.

    Attributes:
        may_show: whether a result may hold what the records can be read from.
        claim: the ε that the verdict is about.
        deadline: on the monotonic clock.
        audits: how many share α for the verdict of a sweep.
        send_candidates: gives a pool's inputs to whoever trains.
    """

    view: AttackerView
    setup: TrainingSetup
    runner: TrialRunner
    config: DPConfig
    settings: Settings
    may_show: bool
    claim: float = math.inf
    deadline: float = math.inf
    audits: int = 1
    send_candidates: Callable[[np.ndarray], None] = lambda _: None

    @property
    def epsilon_upper(self) -> float:
        settings = self.settings
        return accounting.epsilon_upper_bound(self.config, settings.delta, settings.neighbours)

    @property
    def deadline_for_trials(self) -> float:
        """It leaves a little time for the controls that tell what would have been caught."""
        return self.deadline - 0.08 * (self.settings.time_budget or 0)

    def out_of_time(self) -> SettingError:
        return SettingError(
            f"time_budget ran out after {self.runner.models_used} models, before any could be "
            "counted. Allow more time."
        )

    @property
    def no_change(self) -> Change:
        return Change.none(self.view.x)

    @property
    def plain_start(self) -> Start:
        init = self.settings.init
        return Start(init in ("random", "known"), self.settings.init_scale, known=init != "random")

    def context(self, start: Start) -> AttackContext:
        rng = np.random.default_rng([self.settings.seed, *b"attack"])
        neighbours, size = self.settings.neighbours, max(self.settings.poison_size, default=0)
        return AttackContext(neighbours, rng, self._clean_logits, size, start, self.config)

    def as_trained_on(self, inputs: np.ndarray) -> np.ndarray:
        """The engine trains on frozen layers' features."""
        return inputs if self.setup.x is self.view.x else self.view.embed(inputs)

    def arm(self, name: str, start: Start, change: Change, query: Query) -> Arm:
        if self.settings.access == "outputs":
            query = Query(query.queries, candidates=query.candidates)
        if not self.settings.sees_steps:
            query = query._replace(steps=None)
        change = dataclasses.replace(change, x=self.as_trained_on(change.x))
        query = query._replace(queries=self.as_trained_on(query.queries))
        return Arm(name, self.config, start, change, query)

    def _clean_logits(self, inputs: np.ndarray) -> np.ndarray:
        arm = self.arm("pilot", self.plain_start, self.no_change, Query(inputs))
        [table] = self.runner.observe([Request(arm, 1, lambda seen: seen.logits.ravel())])
        return table.reshape(len(inputs), -1)
