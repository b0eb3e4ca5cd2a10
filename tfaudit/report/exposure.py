"""What the claim and the measured leak mean for one person: hits at a few false alarms."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tfaudit.audits.evidence import Stored
from tfaudit.audits.results import AuditResult
from tfaudit.bounds import curves
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.report import training
from tfaudit.report.document import Answer, Table

Limit = Callable[[np.ndarray], np.ndarray]  # From rates of false alarms to the highest hit rates.
BY_EPSILON, BY_DPSGD = "claimed ε allows", "correct DP-SGD allows"
_FALSE_ALARMS = np.array([0.01, 0.001])


def limits(audit: AuditResult, group_size: int) -> dict[str, Limit]:
    """What the claim allows any attack on so many records: by its ε, and as DP-SGD."""
    found: dict[str, Limit] = {}
    if math.isfinite(audit.claimed_epsilon):
        claim = np.array([min(audit.claimed_epsilon, 500)]), np.array([audit.stated["delta"]])
        found[BY_EPSILON] = partial(curves.hit_rate_under, *claim, group_size)
    if math.isfinite(audit.epsilon_upper) and training.held_to_dpsgd(audit):
        fields = DPConfig.__dataclass_fields__
        run: Stored = {name: value for name, value in audit.settings.items() if name in fields}
        neighbours = neighbours_named(audit.stated["neighbours"])
        found[BY_DPSGD] = partial(curves.allowed_hit_rate, DPConfig(**run), neighbours, group_size)
    return found


def one_person(audit: AuditResult) -> Answer:
    found = audit.evidence
    trade_off = found.measured_trade_off(*audit.scores)
    hits = [None if found.shares_randomness else trade_off.hit_rate(r) for r in _FALSE_ALARMS]
    measured = "measured" + f", group of {found.poison_size}" * (found.poison_size > 1)
    columns = {"false alarms": [f"{100 * rate:g}%" for rate in _FALSE_ALARMS]}
    for name, limit in limits(audit, 1).items():
        columns[name] = [_hits(rate) for rate in limit(_FALSE_ALARMS)]
    columns[measured] = ["not measured" if rate is None else _hits(rate) for rate in hits]
    words = (
        "An attacker guesses whether someone's record was trained on. A yes is a hit if it was, "
        "and a false alarm if it was not."
    )
    aside = "By blind guessing, hits are as rare as false alarms."
    table = Table([list(columns), *zip(*columns.values(), strict=True)])
    note = " ".join(_notes(audit, hits))
    return Answer("One person", words, aside, table, note, heading="What it means for one person")


def _hits(rate: float) -> str:
    return f"{rate:.{1 if rate >= 0.01 else 2}%} hits"


def _notes(audit: AuditResult, hits: list[float | None]) -> Iterator[str]:
    found = audit.evidence
    if any(rate is not None for rate in hits):
        yield f"Measured hits are estimates, for {found.planted_is}."
        if found.poison_size > 1:
            yield f"They are for a group of {found.poison_size} records, not for one person, and"
            yield "may exceed the limits beside them."
    else:
        yield f"The audit looks for {found.planted_is}."
    if None in hits:
        rarest = 100 * _FALSE_ALARMS[hits.index(None)]
        yield f"There are too few independent models to measure hits at {rarest:g}% false alarms."
