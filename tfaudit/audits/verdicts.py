"""Every verdict is decided here, with what passes and how a command exits."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfaudit.audits.results import AuditResult

NO_VIOLATION = "no violation found"
INCONCLUSIVE = "inconclusive"
NOT_AS_CLAIMED = "not as claimed"
VIOLATION = "violation"
# From best to worst.
EXIT_STATUS = {NO_VIOLATION: 0, INCONCLUSIVE: 1, NOT_AS_CLAIMED: 3, VIOLATION: 3}
ACCUSING = NOT_AS_CLAIMED, VIOLATION
MISSING, UNMOVED = "missing", "unmoved"  # What became of the controls.


class Doubt(enum.Enum):
    """Why an audit that refuted nothing is no pass."""

    NO_CLAIM = enum.auto()
    UNSUPPORTED_CLAIM = enum.auto()  # The accountant promises less.
    SHARED_RANDOMNESS = enum.auto()
    MOSTLY_NAN = enum.auto()
    NO_CONTROLS = enum.auto()
    UNMOVED_CONTROLS = enum.auto()
    TOO_WEAK = enum.auto()  # Not even a trainer with no noise would have been caught.


def is_supported(claim: float, promised: float) -> bool:
    return promised <= 1.01 * claim  # People round their claims.


def doubt_about(audit: AuditResult) -> Doubt | None:
    if audit.scrutiny is None:
        return None
    if math.isinf(audit.claimed_epsilon):
        return Doubt.NO_CLAIM
    if audit.claims_mechanism and not is_supported(audit.claimed_epsilon, audit.epsilon_upper):
        return Doubt.UNSUPPORTED_CLAIM
    if audit.evidence.shares_randomness:
        return Doubt.SHARED_RANDOMNESS
    if audit.is_mostly_broken:
        return Doubt.MOSTLY_NAN
    if audit.scrutiny.noise_caught is not None:
        return None
    by_controls = {MISSING: Doubt.NO_CONTROLS, UNMOVED: Doubt.UNMOVED_CONTROLS}
    return by_controls.get(audit.scrutiny.controls, Doubt.TOO_WEAK)


def of_audit(audit: AuditResult) -> str:
    if audit.epsilon_lower > audit.claimed_epsilon:
        return VIOLATION
    if audit.scrutiny and audit.scrutiny.mechanism_p <= audit.stated["alpha"]:
        return NOT_AS_CLAIMED
    return INCONCLUSIVE if doubt_about(audit) else NO_VIOLATION


def of_sweep(audits: Sequence[AuditResult]) -> str:
    """The worst verdict of its audits, once they share α."""
    found = (_among(len(audits), audit) for audit in audits)
    return max(found, key=list(EXIT_STATUS).index, default=NO_VIOLATION)


def _among(count: int, audit: AuditResult) -> str:
    alone, alpha = of_audit(audit), audit.stated["alpha"] / count
    if not (scrutiny := audit.scrutiny):
        shared = audit.evidence.epsilon_sharing_alpha(count, audit.stated["delta"])
        return VIOLATION if shared > audit.claimed_epsilon else NO_VIOLATION
    if alone not in ACCUSING or (alone == VIOLATION and scrutiny.claim_p <= alpha):
        return alone
    return NOT_AS_CLAIMED if scrutiny.mechanism_p <= alpha else INCONCLUSIVE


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
