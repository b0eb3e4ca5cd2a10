"""What a check found."""

import dataclasses
from typing import Any

from tfaudit.audits.results import NO_VIOLATION, VIOLATION, versions

INCONCLUSIVE = "inconclusive"
_ESSENTIAL = ("clipping", "sampler", "noise scale")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One way in which a trainer is not the DP-SGD that it claims. Not every one is a leak."""

    probe: str
    cause: str
    evidence: str
    leak: bool = True

    def __str__(self) -> str:
        return f"{self.cause} {self.evidence}"


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One probe's line. `status` is "ok", "leak", "differs" or "not run".

    A check is inconclusive unless every `essential` probe ran.
    """

    probe: str
    status: str
    claimed: str
    measured: str
    essential: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    measurements: list[Measurement]
    findings: list[Finding]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)
    command: str = ""
    kind: str = "check"

    @property
    def not_run(self) -> list[str]:
        return [line.probe for line in self.measurements if line.status == "not run"]

    @property
    def verdict(self) -> str:
        if any(finding.leak for finding in self.findings):
            return VIOLATION
        essential = [m.probe for m in self.measurements if m.essential or m.probe in _ESSENTIAL]
        return INCONCLUSIVE if set(essential) & set(self.not_run) else NO_VIOLATION

    @property
    def reason(self) -> str:
        """Why an inconclusive check is so: the first probe that did not run holds up the others."""
        if self.verdict != INCONCLUSIVE:
            return ""
        first = next(line for line in self.measurements if line.status == "not run")
        return f"the {first.probe} probe did not run, since {first.measured}"

    @property
    def passed(self) -> bool:
        """Nothing was found, and the clipping, the sampler and the noise were all measured."""
        return self.verdict == NO_VIOLATION and not self.findings

    def __bool__(self) -> bool:
        return self.passed
