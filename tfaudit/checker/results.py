"""What a check found."""

import dataclasses
from collections.abc import Mapping

from tfaudit.audits import verdicts
from tfaudit.audits.results import versions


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
class CheckResult(verdicts.Judged):
    """A measurement for each probe, and a finding for each that showed a fault."""

    kind = "check"
    measurements: list[Measurement]
    findings: list[Finding]
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)
    command: str = ""

    @property
    def not_run(self) -> list[str]:
        return [line.probe for line in self.measurements if line.status == "not run"]

    @property
    def verdict(self) -> str:
        missed = any(line.essential and line.status == "not run" for line in self.measurements)
        return verdicts.of_check(any(finding.leak for finding in self.findings), not missed)

    @property
    def reason(self) -> str:
        """Why an inconclusive check is so: the first probe that did not run holds up the others."""
        if self.verdict != verdicts.INCONCLUSIVE:
            return ""
        first = next(line for line in self.measurements if line.status == "not run")
        return f"the {first.probe} probe did not run, since {first.measured}"

    def _has_findings(self) -> bool:
        return bool(self.findings)
