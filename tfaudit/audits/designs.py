"""The designs of experiment. Each turns an attack's plan into arms, and trials into a bound."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tfaudit.attacks.base import Attack, AttackerView, Candidate
from tfaudit.attacks.canaries import CanarySet
from tfaudit.attacks.lottery import Lottery
from tfaudit.attacks.registry import resolve_attack
from tfaudit.audits import paired, pool
from tfaudit.audits.one_run import audit_one_run
from tfaudit.audits.results import AuditResult
from tfaudit.audits.settings import DEFAULT_TRIALS, Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.data.records import Records
from tfaudit.errors import SettingError, require_choice
from tfaudit.mechanism.neighbours import Change, Neighbours
from tfaudit.trials.jobs import Arm, Start

_LARGEST_POISON_SHOWN = 200_000
_FEWEST_DIRECTIONS, _FEWEST_RECORDS = 20, 40


class Design(Protocol):
    """What `Attack.design` names.

    Attributes:
        sweeps: whether its results can make up a sweep.
        any_length: whether its trials are the same however many are asked for.
        reads_steps: whether it has a use for checkpoints.
    """

    sweeps: bool
    any_length: bool
    reads_steps: bool

    def checked(self, attack: Attack, settings: Settings, records: int) -> Settings:
        """The settings as they apply here. Those that cannot are refused."""

    def models(self, attack: Attack, settings: Settings) -> int:
        """About how many it trains."""

    def run(
        self,
        attack: Attack,
        threat: ThreatModel,
    ) -> AuditResult: ...


class CanaryLottery:
    """Many models, each with a few members of a large pool of canaries."""

    sweeps = any_length = reads_steps = True

    def checked(self, attack: Attack, settings: Settings, records: int) -> Settings:
        if settings.calibration_trials or len(settings.poison_size) > 1:
            raise SettingError(
                "A pool learns as it goes, and takes no calibration_trials or list of sizes. "
                "Those are for paired audits, such as --attack=clipbkd."
            )
        if settings.init == "crafted":
            raise SettingError("A pool has no crafted start. Use --attack=clipbkd.")
        return settings

    def models(self, attack: Attack, settings: Settings) -> int:
        return settings.trials or DEFAULT_TRIALS

    def run(self, attack: Attack, threat: ThreatModel) -> AuditResult:
        lottery = attack.plan(threat.view, threat.context(threat.plain_start))
        if not isinstance(lottery, Lottery):
            raise SettingError(f"The {attack.name} attack's plan must be a Lottery.")
        threat.send_candidates(threat.as_trained_on(lottery.inputs))
        return pool.audit_pool(lottery, threat)


class Paired:
    """Many models with one poison, and many without."""

    sweeps, any_length, reads_steps = True, False, False

    def checked(self, attack: Attack, settings: Settings, records: int) -> Settings:
        sizes = settings.poison_size or [size for size in attack.sizes() if 2 * size <= records]
        if not sizes or 2 * max(sizes) > records:
            raise SettingError(f"The poison may be at most half of the {records} records.")
        return dataclasses.replace(settings, poison_size=sizes)

    def models(self, attack: Attack, settings: Settings) -> int:
        return 3 * (settings.trials or DEFAULT_TRIALS)

    def run(self, attack: Attack, threat: ThreatModel) -> AuditResult:
        settings, context = threat.settings, threat.context(threat.plain_start)
        plan = attack.plan(threat.view, context)
        if not (isinstance(plan, (list, tuple)) and {*map(type, plan)} == {Candidate}):
            raise SettingError(f"The {attack.name} attack's plan must be a list of Candidates.")
        candidates: list[Candidate] = list(plan)  # type: ignore[arg-type]
        for candidate in candidates:
            _require_valid(candidate, threat.view, context.size)
        starts = {id(candidate): self._start(candidate, threat) for candidate in candidates}

        def make_arm(name: str, candidate: Candidate, change: Change) -> Arm:
            return threat.arm(name, starts[id(candidate)], change, candidate.query)

        fit = attack.tune or settings.access != "outputs"
        result, winner = paired.PairedAudit(threat, candidates, make_arm, fit).run()
        if not threat.may_show:
            return result.without_poison(1.0 if fit else winner.unit)
        if (record := winner.poison.x[0]).size > _LARGEST_POISON_SHOWN:
            return result
        return dataclasses.replace(result, poison=record.astype(float).round(5).tolist())

    def _start(self, candidate: Candidate, threat: ThreatModel) -> Start:
        if threat.settings.init != "crafted":
            return threat.plain_start
        from tfaudit.attacks.crafted import keep_poison_clipped

        given = threat.config, threat.settings.neighbours, threat.setup.task
        return Start(trainable=keep_poison_clipped(threat.view, candidate, *given))


class OneRun:
    """One model, or a few, with a random half of many canaries."""

    sweeps = any_length = reads_steps = False

    def checked(self, attack: Attack, settings: Settings, records: int) -> Settings:
        if settings.time_budget:
            raise SettingError("time_budget is for audits of many models, not for one run.")
        return settings

    def models(self, attack: Attack, settings: Settings) -> int:
        return attack.runs

    def run(self, attack: Attack, threat: ThreatModel) -> AuditResult:
        settings, start = threat.settings, threat.plain_start
        if settings.init == "crafted":
            start = Start(trainable=attack.crafted_start(threat.view))
        canaries = attack.plan(threat.view, threat.context(start))
        if not isinstance(canaries, CanarySet):
            raise SettingError(f"The {attack.name} attack's plan must be a CanarySet.")
        _require_one_record_each(canaries, settings.neighbours)
        query = canaries.query

        def make_arm(name: str, change: Change, pushes: np.ndarray | None) -> Arm:
            return dataclasses.replace(threat.arm(name, start, change, query), pushes=pushes)

        return audit_one_run(threat, canaries, make_arm)


DESIGNS: dict[str, Design] = {"pool": CanaryLottery(), "paired": Paired(), "one run": OneRun()}


def choose_attack(
    named: Attack | str | None, records: Records, settings: Sequence[Settings], **options: object
) -> Attack:
    """The pool, unless another is named or a setting is one of paired trials. Or unless there are
    so few directions or records that one poison, along the best direction, proves more."""
    if named is None:
        few = records.x[0].size * (len(records.classes) - 1) < _FEWEST_DIRECTIONS
        few |= len(records.x) < _FEWEST_RECORDS
        paired = "tune" in options or any(each.asks_for_pairs for each in settings)
        named = "clipbkd" if paired or (few and "count" not in options) else "pool"
    return resolve_attack(named, **options)


def design_of(attack: Attack) -> Design:
    require_choice("An attack's design", attack.design, DESIGNS)
    return DESIGNS[attack.design]


def _require_valid(candidate: Candidate, view: AttackerView, size: int) -> None:
    """A poison that no trainer can learn would pass any of them."""
    poison, shape, classes = candidate.poison, view.x.shape[1:], len(view.classes)
    numbers = (poison.slots, len(view.x)), (poison.y, classes), (candidate.flipped, classes)
    whole = all(np.shape(n) == (size,) and np.asarray(n).dtype.kind in "iu" for n, _ in numbers)
    if not (whole and all(np.isin(n, np.arange(end)).all() for n, end in numbers)):
        raise SettingError(f"A poison needs {size} slots in the data, and as many valid labels.")
    if np.shape(poison.x) != (size, *shape) or np.shape(candidate.query.queries)[1:] != shape:
        raise SettingError(f"A poison needs {size} records, and queries, each of shape {shape}.")
    if not np.isfinite(candidate.query.queries).all():  # Every model would give NaN.
        raise SettingError("A poison needs finite queries, and then a score of its own.")


def _require_one_record_each(canaries: CanarySet, neighbours: Neighbours) -> None:
    """A coin that decides more than these neighbours differ in would convict a correct trainer."""
    (on, pushed), (off, left) = (canaries.include(np.full(canaries.size, c)) for c in (True, False))
    slots, pushes = np.union1d(on.slots, off.slots), np.zeros(0) if pushed is None else pushed
    if len(slots) + len(pushes) > canaries.size or np.any(np.abs(pushes) > 1):
        raise SettingError("Each coin may decide one record, or one push of a clip norm.")
    pushes_anyway = left is not None and left.any()
    if neighbours.blanks and (pushes_anyway or not np.isin(slots, off.slots[off.absent]).all()):
        raise SettingError("Under add, a canary left out is a blank: use neighbours.other_side.")
