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
from tfaudit.audits.verdicts import ACCUSING, VIOLATION
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.mechanism.samplers.base import sampler_named
from tfaudit.report import answers, exposure, plots, repeat, training
from tfaudit.report.base import Report
from tfaudit.report.document import (
    EPSILON_IS,
    Answers,
    Bars,
    Document,
    Figure,
    Figures,
    Paragraph,
    Table,
    number,
)
from tfaudit.report.looks import LOOKS, NOTHING_CLAIMED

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
            ("Proven", "≥ " + number(self.epsilon_lower, math.floor), self.epsilon_lower),
        ]
        found, assumed = self.evidence, "With an assumption, and not part of the verdict"
        facts = found.sentence(), found.cost(self.accuracy)
        gloss = f"{EPSILON_IS} {answers.why_it_stopped(self)}".strip()
        parts = [
            Answers([answers.finding(self), exposure.one_person(self), answers.next_step(self)]),
            self._circumstances(),
            Bars(bars, heading="The figures"),
            Table(list(self._bounds()), headed=False),
            Paragraph(" ".join(filter(None, [*facts, *self._cautions()]))),
            training.own_data(self, self.holds_records),
            Figures(list(self._figures())),
            training.threat_model(aside=self._assumptions()),
            Paragraph(" ".join(self._curve_notes()), heading=assumed, needs_heading=True),
            training.cost(self),
        ]
        look = (
            NOTHING_CLAIMED
            if math.isinf(self.claimed_epsilon) and self.passed
            else LOOKS[self.verdict]
        )
        command, settings = self.command or self._python_call(), {**self.settings, **self.versions}
        return Document(found.title, look, self._headline(), parts, command, settings, gloss)

    def _headline(self) -> str:
        for places in range(2, 9):  # As many as it takes to see a violation.
            proven = number(self.epsilon_lower, math.floor, places)
            claim = number(self.claimed_epsilon, round, places)
            if self.verdict != VIOLATION or float(proven) > float(claim):
                break
        if self.verdict == VIOLATION:
            return f"Violation: ε is at least {proven}, but the claim is {claim}."
        rest = (
            "there is no finite claim"
            if math.isinf(self.claimed_epsilon)
            else f"the claim is {claim}"
        )
        return f"{self.verdict.capitalize()}: ε is at least {proven}, and {rest}."

    def _bounds(self) -> Iterator[tuple[str, str, str]]:
        """(name, value, meaning)."""
        sure = f"ε is at least this: the attack proves it, with {_confidence(self.stated['alpha'])}"
        yield "Lower bound", number(self.epsilon_lower, math.floor), sure
        if promise := self._promise():
            yield "Upper bound", number(self.epsilon_upper), promise
        if math.isfinite(self.claimed_epsilon) and not (
            promise and self.claimed_epsilon == self.epsilon_upper
        ):
            yield "Claim", number(self.claimed_epsilon), "as you stated it"
        most = "the most that a perfect attack could prove with this many models"
        if size := self.evidence.ceiling_size(self.stated.get("poison_size")):
            most += f", at poison size {size}"
        yield "Ceiling", number(self.epsilon_ceiling), most
        yield "δ (delta)", f"{self.stated['delta']:g}", "the chance of a leak that ε does not cover"

    def _cautions(self) -> Iterator[str]:
        """What a reader could get wrong."""
        yield from self.evidence.cautions()
        if self.verdict not in ACCUSING and self.epsilon_ceiling <= self.claimed_epsilon < math.inf:
            yield "The claim lies beyond the ceiling, so the lower bound could not have refuted it."

    def _curve_notes(self) -> Iterator[str]:
        for key, assumption in _CURVE_FIGURES.items():
            if key in self.curve_based:
                yield f"ε ≥ {number(self.curve_based[key], math.floor)}, if {assumption}."
        if math.isfinite(noise := self.curve_based.get("noise_multiplier_at_most", math.inf)):
            claimed = self.stated["noise_multiplier"]
            yield f"Then its noise multiplier is at most {noise:.3g} (claimed: {claimed:.3g})."

    def _figures(self) -> Iterator[Figure]:
        found = self.evidence
        caption = "Hits against false alarms, as the attack grows bolder. The higher the measured "
        caption += "line, the more leaks. It is an estimate, and roughest at its left end."
        caption += " The band must not rise clear of the claim." * found.independent
        if found.poison_size > 1:
            caption += f" All lines are for a group of {found.poison_size} records."
        limits = exposure.limits(self, found.poison_size)
        yield Figure("Trade-off curve", caption, partial(plots.trade_off, self, limits))
        if found.growth:
            caption = "The bound holds at every point, so an audit may stop at any time. "
            caption += "Above the claim, it proves a violation."
            yield Figure("The bound as models are added", caption, partial(plots.growth, self))
        caption = f"A score is how sure the attack is that the {found.planted} was trained on. "
        caption += "The less the two heaps overlap, the more the training leaks."
        if self.scores_with:
            yield Figure("Scores", caption, partial(plots.score_distributions, self))
        if self.poison is not None:
            record = np.asarray(self.poison, float)
            caption = f"Values from {record.min():.3g} to {record.max():.3g}.{found.about_poison()}"
            yield Figure("The poison", caption, partial(plots.poison, record))

    def _promise(self) -> str:
        """What the upper bound means. Empty where none applies."""
        if not training.held_to_dpsgd(self):
            return ""
        record = neighbours_named(self.stated["neighbours"]).record
        batches = sampler_named(self.stated["sampling"]).adjective
        return f"from DP-SGD's formula (the accountant): {record}, {batches} batches"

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
