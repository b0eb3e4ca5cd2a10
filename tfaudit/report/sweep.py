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
from tfaudit.report.document import Document, Figure, Figures, Paragraph, Table, number


@dataclasses.dataclass(frozen=True, repr=False)
class SweepReport(Report):
    """Several paired audits. Each bound holds at α; for the one verdict, they share it."""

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
            f"Each measured ε is a lower bound at α = {first.settings['alpha']:g}. The verdict "
            "shares that α among all of them. A low bound certifies nothing."
        )
        names = (
            f"{training.start_of(a)} start, clip {a.settings['l2_norm_clip']:g}" for a in audits
        )
        draw = functools.partial(plots.measured_against_claimed, audits, list(names))
        folders = "Each audit has a full report in a folder of its own, beside this file."
        parts = [
            training.circumstances(audits, holds_records),
            training.own_data(first, holds_records),
            Figures([Figure("Measured against claimed ε", "", draw, (6, 4))]),
            Table(list(self._rows()), heading="Audits"),
            Paragraph(note, folders, style="quiet"),
            training.threat_model(aside=training.attacker(audits)),
        ]
        headline = f"{verdict.capitalize()} in a sweep of {len(audits)} audits."
        command = self.command or repeat.python_call(*audits, sweep=True)
        settings = {**first.settings, **first.versions}
        return Document("sweep", verdict, headline, parts, command, settings)

    def _rows(self) -> Iterator[list[str]]:
        varied = [
            name
            for name in ("batch_size", "epochs", "learning_rate", "sampling")
            if len({audit.settings[name] for audit in self.results}) > 1
        ]
        figures = "claimed ε", "measured ε", "ceiling", "poison size", "accuracy"
        yield ["noise", "clip", *(name.replace("_", " ") for name in varied), "start", *figures]
        for audit in self.results:
            yield [
                f"{audit.settings['noise_multiplier']:.3g}",
                f"{audit.settings['l2_norm_clip']:g}",
                *(str(audit.settings[name]) for name in varied),
                training.start_of(audit),
                number(audit.claimed_epsilon),
                number(audit.epsilon_lower, math.floor),
                number(audit.epsilon_ceiling),
                str(audit.evidence.poison_size),
                f"{audit.accuracy:.1%}",
            ]
