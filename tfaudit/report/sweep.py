"""The report of a sweep."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Self

from tfaudit.audits import verdicts
from tfaudit.audits.evidence import Stored
from tfaudit.report import plots, repeat, training
from tfaudit.report.audit import AuditReport
from tfaudit.report.base import Report
from tfaudit.report.document import EPSILON_IS, Document, Figure, Figures, Paragraph, Table, number
from tfaudit.report.looks import LOOKS


@dataclasses.dataclass(frozen=True, repr=False)
class SweepReport(Report):
    """Several audits. Each bound holds at α; for the one verdict, they share it."""

    kind = "sweep"
    results: list[AuditReport]
    command: str = ""
    holds_records: bool = False  # In its folder, where earlier sweeps may have left audits.

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        results = list(map(AuditReport.from_stored, stored["results"]))
        return super().from_stored(stored | {"results": results})

    @property
    def verdict(self) -> str:
        return verdicts.of_sweep(self.results)

    def document(self) -> Document:
        audits, first, verdict = self.results, self.results[0], self.verdict
        holds_records = self.holds_records or any(audit.holds_records for audit in audits)
        note = (
            "Each measured ε is a lower bound: ε is at least that, but for a chance of "
            f"α = {first.settings['alpha']:g}. The ceiling is the most that a perfect attack could "
            "prove. The sweep's verdict is the worst of its audits', once they share α, so one "
            "that barely fails alone leaves it inconclusive. A low bound certifies nothing."
        )
        names = (
            f"{training.start_of(a)} start, clip {a.settings['l2_norm_clip']:g}" for a in audits
        )
        draw = functools.partial(plots.measured_against_claimed, audits, list(names))
        folders = "Each audit has a full report in a folder of its own, beside this file."
        parts = [
            training.circumstances(audits, holds_records),
            training.own_data(first, holds_records),
            Table(list(self._rows()), verdict_column=0, heading="Audits"),
            Paragraph(note, folders, style="quiet"),
            Figures([Figure("Measured against claimed ε", "", draw, (6, 4))]),
            training.threat_model(aside=training.attacker(audits)),
        ]
        headline = f"{verdict.capitalize()} in a sweep of {len(audits)} audits."
        command = self.command or repeat.python_call(*audits, sweep=True)
        settings = {**first.settings, **first.versions}
        return Document("sweep", LOOKS[verdict], headline, parts, command, settings, EPSILON_IS)

    def _rows(self) -> Iterator[list[str]]:
        varied = [
            name
            for name in ("batch_size", "epochs", "learning_rate", "sampling")
            if len({audit.settings[name] for audit in self.results}) > 1
        ]
        grouped = any(audit.evidence.poison_size > 1 for audit in self.results)
        figures = "claimed ε", "measured ε", "ceiling", *["poison size"] * grouped, "accuracy"
        names = (name.replace("_", " ") for name in varied)
        yield ["verdict", "noise", "clip", *names, "start", *figures]
        for audit in self.results:
            yield [
                audit.verdict,
                f"{audit.settings['noise_multiplier']:.3g}",
                f"{audit.settings['l2_norm_clip']:g}",
                *(str(audit.settings[name]) for name in varied),
                training.start_of(audit),
                number(audit.claimed_epsilon),
                number(audit.epsilon_lower, math.floor),
                number(audit.epsilon_ceiling),
                *[str(audit.evidence.poison_size)] * grouped,
                "" if audit.accuracy is None else f"{audit.accuracy:.1%}",
            ]
