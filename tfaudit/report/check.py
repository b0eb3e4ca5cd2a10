"""The report of a check."""

import dataclasses
from typing import Self

from tfaudit.audits.evidence import Stored
from tfaudit.audits.verdicts import NO_VIOLATION, NOT_AS_CLAIMED
from tfaudit.checker.results import CheckResult, Finding, Measurement
from tfaudit.report import repeat
from tfaudit.report.base import Report
from tfaudit.report.document import Bullets, Document, Paragraph, Table
from tfaudit.report.looks import LOOKS

_ESSENTIAL_IF_UNSAID = ("clipping", "sampler", "noise scale")  # In the results of 0.2.0.


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport(CheckResult, Report):
    """One check of a trainer. It is true if `passed`."""

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        lines = [
            Measurement(**{"essential": line["probe"] in _ESSENTIAL_IF_UNSAID, **line})
            for line in stored["measurements"]
        ]
        findings = [Finding(**finding) for finding in stored["findings"]]
        return super().from_stored(stored | {"measurements": lines, "findings": findings})

    def document(self) -> Document:
        harmless, settings = "This alone is no leak.", {**self.settings, **self.versions}
        points = [(f.cause, f.evidence, "" if f.leak else harmless) for f in self.findings]
        rows = [("probe", "status", "claimed", "measured")]
        rows += [(m.probe, m.status, m.claimed, m.measured) for m in self.measurements]
        limits = (
            f"A correct trainer gets a finding with probability at most {settings.get('alpha')}. "
            "A probe that did not run is neither a pass nor a leak, and probes cannot prove that "
            "a trainer is private."
        )
        parts = [
            Bullets(points, heading="Findings"),
            Table(rows, status_column=1, heading="Probes"),
            Paragraph(aside=limits, style="quiet"),
        ]
        options = repeat.keywords(settings, "sampling", "alpha")
        call = self.command or f"tfaudit.check_trainer({settings.get('trainer')}, {options})"
        differs = self.verdict == NO_VIOLATION and not self.passed
        look = LOOKS[NOT_AS_CLAIMED if differs else self.verdict]
        return Document("check of a trainer", look, self._headline(), parts, call, settings)

    def _headline(self) -> str:
        if leaks := sum(finding.leak for finding in self.findings):
            return f"Violation: the trainer leaks in {leaks} way{'s' * (leaks > 1)}."
        if self.reason:
            return f"Inconclusive: {self.reason.rstrip('.')}."
        if self.findings:
            return "No leak found, but the trainer differs from its claim."
        missed = len(self.not_run)
        rest = f", and {missed} did not run" if missed else ""
        return f"Passed: {len(self.measurements) - missed} probes found nothing{rest}."
