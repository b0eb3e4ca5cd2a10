"""Every verdict is decided here, with what passes and how a command exits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfaudit.audits.results import AuditResult

NO_VIOLATION = "no violation found"
INCONCLUSIVE = "inconclusive"
VIOLATION = "violation"
EXIT_STATUS = {NO_VIOLATION: 0, INCONCLUSIVE: 1, VIOLATION: 3}


def of_audit(epsilon_lower: float, claim: float) -> str:
    return VIOLATION if epsilon_lower > claim else NO_VIOLATION


def of_sweep(audits: Sequence[AuditResult]) -> str:
    """The worst verdict of its audits, once they share α."""
    bounds = (a.evidence.epsilon_sharing_alpha(len(audits), a.stated["delta"]) for a in audits)
    found = map(of_audit, bounds, (audit.claimed_epsilon for audit in audits))
    return max(found, key=EXIT_STATUS.__getitem__, default=NO_VIOLATION)


def of_check(leaks: bool, essentials_ran: bool) -> str:
    return VIOLATION if leaks else NO_VIOLATION if essentials_ran else INCONCLUSIVE


class Judged:
    """Anything with a verdict. It is true only if it passed."""

    @property
    def verdict(self) -> str:
        raise NotImplementedError

    def _has_findings(self) -> bool:
        return False

    @property
    def passed(self) -> bool:
        """No violation was found, and no other fault: a check's finding need not be a leak."""
        return self.verdict == NO_VIOLATION and not self._has_findings()

    def __bool__(self) -> bool:
        return self.passed
