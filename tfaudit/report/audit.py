"""The report of one audit. Its evidence brings the words in which kinds of audit differ."""

import dataclasses
import decimal
import math
from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np

from tfaudit.audits.evidence import EVIDENCE, Stored
from tfaudit.audits.results import AuditResult, Scrutiny
from tfaudit.audits.verdicts import VIOLATION
from tfaudit.bounds import curves
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.mechanism.samplers.base import sampler_named
from tfaudit.report import plots, repeat, training
from tfaudit.report.base import Report
from tfaudit.report.document import Bars, Document, Figure, Figures, Paragraph, Table, number

_CURVE_FIGURES = {
    "epsilon_claimed_curve": "the trainer is this DP-SGD with some amount of noise",
    "epsilon_gaussian_curve": "the trade-off curve is Gaussian",
    "epsilon_independent_noise": "each canary passes through Gaussian noise of its own",
}


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(AuditResult, Report):
    """One audit. See `AuditResult` for its fields."""

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        read: Stored = {"evidence": EVIDENCE[stored["kind"]].from_stored(stored["evidence"])}
        for name in ("scores_with", "scores_without"):
            read[name] = [float(score) for score in stored[name]]
        read |= {n: math.inf for n in ("epsilon_upper", "claimed_epsilon") if stored[n] is None}
        read["curve_based"] = {
            n: math.inf if v is None else v for n, v in stored["curve_based"].items()
        }
        if stored.get("scrutiny"):
            read["scrutiny"] = Scrutiny(**stored["scrutiny"])
        # A result that does not say so itself dates from before records were kept out of it.
        unsaid = {"holds_records": stored["settings"].get("public_data") is False}
        return super().from_stored(unsaid | stored | read)

    def document(self) -> Document:
        bars = [
            ("Claimed", number(self.claimed_epsilon), self.claimed_epsilon),
            ("Measured", "≥ " + number(self.epsilon_lower, math.floor), self.epsilon_lower),
            ("Ceiling", number(self.epsilon_ceiling), self.epsilon_ceiling),
        ]
        assumed = "With an assumption, and not part of the verdict"
        parts = [
            self._circumstances(),
            Bars(bars),
            Table(list(self._bounds()), headed=False),
            Paragraph(" ".join([self.evidence.sentence(), *self._cautions()])),
            training.own_data(self, self.holds_records),
            Figures(list(self._figures())),
            training.threat_model(self._assumptions()),
            Paragraph(" ".join(self._curve_notes()), heading=assumed, needs_heading=True),
            Paragraph(training.cost(self) if self.models_trained else "", heading="The models"),
        ]
        title, command = self.evidence.title, self.command or self._python_call()
        settings = {**self.settings, **self.versions}
        return Document(title, self.verdict, self._headline(), parts, command, settings)

    def _headline(self) -> str:
        for places in range(2, 9):  # As many as it takes to see a violation.
            proven = number(self.epsilon_lower, math.floor, places)
            claim = number(self.claimed_epsilon, round, places)
            if self.verdict != VIOLATION or float(proven) > float(claim):
                break
        if self.verdict == VIOLATION:
            return f"Violation: ε is at least {proven}, but the claim is {claim}."
        if math.isinf(self.claimed_epsilon):
            return f"ε is at least {proven}. There is no finite claim to test."
        return f"{self.verdict.capitalize()}: ε is at least {proven}, and the claim is {claim}."

    def _bounds(self) -> Iterator[tuple[str, str, str]]:
        """(name, value, meaning)."""
        confidence, delta = _confidence(self.stated["alpha"]), self.stated["delta"]
        sure = f"proven by the attack, with {confidence}, at δ = {delta:g}"
        yield "Lower bound", number(self.epsilon_lower, math.floor), sure
        if promise := self._promise():
            yield "Upper bound", number(self.epsilon_upper), promise
        if self.claimed_epsilon != self.epsilon_upper:
            yield "Claim", number(self.claimed_epsilon), "as you stated it"
        most = "the most that a perfect attack could prove with these trials"
        if size := self.evidence.ceiling_size(self.stated.get("poison_size")):
            most += f", at poison size {size}"
        yield "Ceiling", number(self.epsilon_ceiling), most

    def _cautions(self) -> Iterator[str]:
        """What a reader could get wrong."""
        yield from self.evidence.cautions()
        if self.verdict != VIOLATION:
            yield "A low bound certifies nothing: a better attack may find more."
            if self.epsilon_ceiling <= self.claimed_epsilon < math.inf:
                yield "The claim lies beyond the ceiling, so this audit could not have refuted it."
                if self.evidence.ceiling_size(None) not in (None, 1):
                    yield "A smaller poison_size has a higher ceiling."

    def _curve_notes(self) -> Iterator[str]:
        for key, assumption in _CURVE_FIGURES.items():
            if key in self.curve_based:
                yield f"ε ≥ {number(self.curve_based[key], math.floor)}, if {assumption}."
        if math.isfinite(noise := self.curve_based.get("noise_multiplier_at_most", math.inf)):
            claimed = self.stated["noise_multiplier"]
            end = ": the evidence contradicts the claimed mechanism" if noise < claimed else ""
            yield f"Then its noise multiplier is at most {noise:.3g} (claimed: {claimed:.3g}){end}."

    def _figures(self) -> Iterator[Figure]:
        found = self.evidence
        caption = "The less the two overlap, the more the training leaks."
        yield Figure("Scores", caption, partial(plots.score_distributions, self))
        caption = "What the test achieves at each threshold."
        caption += " The band must not clear the claim." * found.independent
        yield Figure("Trade-off curve", caption, partial(plots.trade_off, self, self._allowed))
        if self.poison is not None:
            record = np.asarray(self.poison, float)
            caption = f"Values from {record.min():.3g} to {record.max():.3g}.{found.about_poison()}"
            yield Figure("The poison", caption, partial(plots.poison, record))

    def _allowed(self, rates_without: np.ndarray) -> np.ndarray | None:
        """The highest hit rates that the claim allows: the stated one, or the accountant's."""
        size = self.evidence.poison_size
        if self.claimed_epsilon != self.epsilon_upper:
            claim = np.array([min(self.claimed_epsilon, 500)]), np.array([self.stated["delta"]])
            return curves.hit_rate_under(*claim, size, rates_without)
        if not self._promise():
            return None
        run: Stored = {k: v for k, v in self.settings.items() if k in DPConfig.__dataclass_fields__}
        neighbours = neighbours_named(self.stated["neighbours"])
        return curves.allowed_hit_rate(DPConfig(**run), neighbours, size, rates_without)

    def _promise(self) -> str:
        """What the upper bound means. Empty where there is none."""
        record = neighbours_named(self.stated["neighbours"]).record
        batches = sampler_named(self.stated["sampling"]).adjective
        return f"what the accountant promises for {record} and {batches} batches"

    def _circumstances(self) -> Paragraph:
        return training.circumstances([self], self.holds_records)

    def _assumptions(self) -> str:
        return training.attacker([self])

    def _python_call(self) -> str:
        return repeat.python_call(self)


class ScoresReport(AuditReport):
    """An audit of scores from elsewhere, which knows nothing of the training."""

    def _promise(self) -> str:
        return ""

    def _circumstances(self) -> Paragraph:
        return Paragraph()

    def _assumptions(self) -> str:
        chosen = "must have been chosen without them"
        if self.settings["threshold"] is None:
            chosen = "was searched for, at a cost in α"
        return f"The scores are taken to come from independent models. The threshold {chosen}."

    def _python_call(self) -> str:
        options = repeat.keywords(self.settings, *self.settings)
        return f"tfaudit.audit_scores(scores_with, scores_without, {options})"


def _confidence(alpha: float) -> str:
    if alpha < 1e-6:
        return f"confidence 1 − {alpha:g}"
    return f"{(100 - 100 * decimal.Decimal(f'{alpha:g}')).normalize():f}% confidence"
