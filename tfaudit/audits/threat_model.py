"""Turns an attack into arms, and holds it to the threat model: the start and the access."""

import dataclasses
import math
from typing import Any

import numpy as np

from tfaudit.attacks.base import Attack, AttackContext, AttackerView, Candidate
from tfaudit.attacks.canaries import OneRunAttack
from tfaudit.audits import paired
from tfaudit.audits.one_run import audit_one_run
from tfaudit.audits.results import AuditResult
from tfaudit.audits.settings import Settings
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, Query, Start, TrainingSetup
from tfaudit.trials.runner import Request, TrialRunner

_LARGEST_POISON_SHOWN = 200_000


@dataclasses.dataclass
class ThreatModel:
    target: AttackerView
    setup: TrainingSetup
    runner: TrialRunner
    config: DPConfig
    settings: Settings
    may_show: bool  # Whether a result may hold what the records can be read from.

    def paired(self, attack: Attack, claim: float, began: float) -> AuditResult:
        settings = self.settings
        self.runner.progress.say(paired.announce(settings, claim))
        candidates = attack.candidates(self.target, self._context(), settings.poison_size[-1])
        starts = {id(candidate): self._start_for(candidate) for candidate in candidates}
        fit = attack.tune or settings.access == "weights"
        findings, winner = paired.PairedAudit(
            self.runner,
            candidates,
            lambda name, candidate, change: self._arm(
                name, starts[id(candidate)], change, candidate.query
            ),
            self.config,
            settings,
            claim,
            fit,
            deadline=began + (settings.time_budget or math.inf),
        ).run()
        if not self.may_show:
            return findings.without_poison(1.0 if fit else winner.unit)
        record = winner.poison.x[0]
        shown = record.size <= _LARGEST_POISON_SHOWN
        return dataclasses.replace(
            findings, poison=record.astype(float).round(5).tolist() if shown else None
        )

    def one_run(self, attack: Any, claim: float) -> AuditResult:
        assert isinstance(attack, OneRunAttack)
        start = self._plain_start()
        if self.settings.init == "crafted":
            from tfaudit.attacks import crafted

            count = attack.count_for(self.target)  # type: ignore[attr-defined]
            start = Start(trainable=crafted.silence_units(self.target.model, count))
        canaries = attack.plan(self.target, self._context(), start)

        def make_arm(name: str, change: Change, pushes: np.ndarray | None) -> Arm:
            return dataclasses.replace(
                self._arm(name, start, change, canaries.query), pushes=pushes
            )

        return audit_one_run(
            self.runner,
            canaries,
            make_arm,
            self.config,
            self.settings,
            claim,
            self.may_show,
        )

    def _context(self) -> AttackContext:
        rng = np.random.default_rng([self.settings.seed, *b"attack"])
        return AttackContext(self.settings.neighbours, rng, self._clean_logits)

    def _clean_logits(self, inputs: np.ndarray) -> np.ndarray:
        nothing = Change.none(inputs)
        arm = self._arm("pilot", self._plain_start(), nothing, Query(inputs))
        [table] = self.runner.observe([Request(arm, 1, lambda seen: seen.logits.ravel())])
        return table.reshape(len(inputs), -1)

    def _plain_start(self) -> Start:
        init = self.settings.init
        return Start(init in ("random", "known"), self.settings.init_scale, known=init != "random")

    def _start_for(self, candidate: Candidate) -> Start:
        if self.settings.init != "crafted":
            return self._plain_start()
        from tfaudit.attacks import crafted

        weights = crafted.keep_poison_clipped(
            self.target,
            candidate,
            self.config,
            self.settings.neighbours,
            self.setup.task,
        )
        return Start(trainable=weights)

    def _arm(self, name: str, start: Start, change: Change, query: Query) -> Arm:
        if self.settings.access == "outputs":
            query = query._replace(contrast=None)
        if self.setup.x is not self.target.x:  # The engine trains on frozen layers' features.
            change = dataclasses.replace(change, x=self.target.embed(change.x))
            query = query._replace(queries=self.target.embed(query.queries))
        return Arm(name, self.config, start, change, query)
