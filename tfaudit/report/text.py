"""A result in words. The terminal and the page say the same sentences."""

import decimal
import math
import textwrap
from collections.abc import Callable
from typing import Any

from tfaudit.audits import compiled
from tfaudit.audits.results import VIOLATION, unsupported_claim
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.mechanism.samplers.base import sampler_named

_WIDTH = 92

_STARTS = {
    "fixed": "Every model starts from the same weights, which the attacker knows.",
    "random": "Every model starts from fresh random weights, which the attacker does not know.",
    "known": "Every model starts from fresh random weights, which the attacker knows.",
    "crafted": "Every model starts from weights that the attacker crafted.",
}
_CURVE_FIGURES = {
    "epsilon_claimed_curve": "ε ≥ {}, if the trainer is this DP-SGD with some amount of noise",
    "epsilon_gaussian_curve": "ε ≥ {}, if the trade-off curve is Gaussian",
    "epsilon_independent_noise": "ε ≥ {}, if each canary passes through Gaussian noise of its own",
}


def number(value: float, rounding: Callable[[float], int] = round, places: int = 2) -> str:
    """Lower bounds pass `math.floor`, so that rounding adds nothing. Nothing else becomes 0."""
    if math.isinf(value):
        return "∞"
    if rounding is round and (0 < value < 0.01 or value > 1e6):
        return f"{value:.{places}g}"
    return f"{rounding(value * 10**places) / 10**places:.{places}f}"


def _confidence(alpha: float) -> str:
    if alpha < 1e-6:
        return f"confidence 1 − {alpha:g}"
    return f"{(100 - 100 * decimal.Decimal(f'{alpha:g}')).normalize():f}% confidence"


def headline(report: Any) -> str:
    """The verdict in a sentence."""
    if report.kind == "check":
        return _check_headline(report)
    if report.kind == "sweep":
        found = "Violation" if report.verdict == VIOLATION else "No violation found"
        return f"{found} in a sweep of {len(report.results)} audits."
    for places in range(2, 9):  # As many as it takes to see a violation.
        proven = number(report.epsilon_lower, math.floor, places)
        claim = number(report.claimed_epsilon, round, places)
        if report.verdict != VIOLATION or float(proven) > float(claim):
            break
    if report.verdict == VIOLATION:
        return f"Violation: ε is at least {proven}, but the claim is {claim}."
    if math.isinf(report.claimed_epsilon):
        return f"ε is at least {proven}. There is no finite claim to test."
    return f"No violation found: ε is at least {proven}, and the claim is {claim}."


def figures(result: Any) -> list[tuple[str, str, str]]:
    """(name, value, meaning)."""
    settings = result.settings
    confidence = _confidence(settings["alpha"])
    sure = f"proven by the attack, with {confidence}, at δ = {settings['delta']:g}"
    rows = [("Lower bound", number(result.epsilon_lower, math.floor), sure)]
    if result.kind != "scores":
        record = neighbours_named(settings["neighbours"]).record
        batches = sampler_named(settings["sampling"]).adjective
        promise = f"what the accountant promises for {record} and {batches} batches"
        rows.append(("Upper bound", number(result.epsilon_upper), promise))
    if result.claimed_epsilon != result.epsilon_upper:
        rows.append(("Claim", number(result.claimed_epsilon), "as you stated it"))
    most = "the most that a perfect attack could prove with these trials"
    if result.kind == "paired":
        size = result.evidence["poison_size"]
        if "repeated_models" not in result.evidence:  # Saved by 0.2.0, for the smallest size.
            size = settings["poison_size"][0]
        most += f", at poison size {size}"
    return [*rows, ("Ceiling", number(result.epsilon_ceiling), most)]


def evidence(result: Any) -> str:
    found = result.evidence
    if result.kind == "one run":
        return (
            f"A fair coin included each of {found['canaries']:,} canaries. The test guessed on "
            f"{found['guesses']:,} of them, and was right on {found['correct']:,}."
        )
    return (
        f"The test flagged {found['hits_with']:,} of {found['trials_with']:,} models trained with "
        f"the poison, and {found['hits_without']:,} of {found['trials_without']:,} without it."
    )


def cautions(result: Any) -> list[str]:
    """What a reader could get wrong."""
    notes = []
    if result.evidence["at_ceiling"]:
        notes.append(
            "The test never erred, so the bound is at its ceiling: more trials would prove more."
        )
    if result.evidence["broken_models"]:
        notes.append(
            f"{result.evidence['broken_models']} models ended in NaN. They count as evidence."
        )
    if repeated := result.evidence.get("repeated_models"):
        notes.append(
            f"{repeated:,} more models repeated others bit for bit, and were not counted. Trials "
            "seem to share their randomness: draw it from config.seed, or from the system."
        )
    if result.verdict != VIOLATION:
        notes.append("A low bound certifies nothing: a better attack may find more.")
        if result.epsilon_ceiling <= result.claimed_epsilon < math.inf:
            notes.append(
                "The claim lies beyond the ceiling, so this audit could not have refuted it."
            )
            if result.kind == "paired" and result.evidence["poison_size"] > 1:
                notes.append("A smaller poison_size has a higher ceiling.")
    return notes


def circumstances(report: Any) -> list[str]:
    """Where the audit was not what its reader may take it for."""
    if report.kind in ("check", "scores"):
        return []
    audits, notes = audits_in(report), []
    if reused := sum(audit.models_reused for audit in audits):
        total = sum(audit.models_trained for audit in audits)
        notes.append(f"{reused:,} of the {total:,} models were reused from an earlier run.")
    for audit in audits:
        settings = audit.settings
        if audit.compiled_with:
            notes.append(compiled.sentence(audit.compiled_with, settings["learning_rate"]))
        claim, noise = audit.claimed_epsilon, settings["noise_multiplier"]
        notes.append(unsupported_claim(claim, audit.epsilon_upper, noise))
    if holds_records(report):
        notes.append("Your records may be read from this result or its folder: do not pass it on.")
    return list(filter(None, dict.fromkeys(notes)))


def holds_records(report: Any) -> bool:
    return any(part.holds_records for part in (report, *audits_in(report)))


def scores_are_independent(result: Any) -> bool:
    """One run's are not, nor those of trials that repeat. No band may be drawn from them."""
    return result.kind != "one run" and not result.evidence.get("repeated_models")


def curve_notes(result: Any) -> list[str]:
    """The figures that rest on an assumption, each with it."""
    found = result.curve_based
    notes = [
        line.format(number(found[key], math.floor)) + "."
        for key, line in _CURVE_FIGURES.items()
        if key in found
    ]
    if math.isfinite(noise := found.get("noise_multiplier_at_most", math.inf)):
        claimed = result.settings["noise_multiplier"]
        outcome = ": the evidence contradicts the claimed mechanism" if noise < claimed else ""
        notes.append(
            f"Then its noise multiplier is at most {noise:.3g} (claimed: {claimed:.3g}){outcome}."
        )
    return notes


def audits_in(report: Any) -> list[Any]:
    return report.results if report.kind == "sweep" else [report]


def threat_model(report: Any) -> list[str]:
    audits = audits_in(report)
    settings = audits[0].settings
    if report.kind == "scores":
        chosen = (
            "was searched for, at a cost in α"
            if settings["threshold"] is None
            else "must have been chosen without them"
        )
        return [f"The scores are taken to come from independent models. The threshold {chosen}."]
    sizes = sorted({audit.evidence.get("poison_size", 1) for audit in audits})
    records = " or ".join(map(str, sizes)) + " poison record" + "s" * (sizes[-1] > 1)
    records = "a canary" if report.kind == "one run" else records
    sees = "weights" if settings["access"] == "weights" else "outputs only"
    inits = starts_in(report)
    starts = [
        f"{init.capitalize()} start: " * (len(inits) > 1) + _STARTS[init]
        for init in inits
        if settings["model"]
    ]
    return [
        f"Attack: {settings['attack']}. Of the two data sets, "
        + neighbours_named(settings["neighbours"]).difference.format(records)
        + ".",
        *(starts or ["The trainer chooses its own start."]),
        f"The attacker knows the other records, and sees the final model's {sees}.",
    ]


def start_of(result: Any) -> str:
    return result.settings["init"] if result.settings["model"] else "trainer's"


def starts_in(report: Any) -> list[str]:
    return list(dict.fromkeys(map(start_of, audits_in(report))))


def cost(result: Any) -> str:
    trainer = result.settings["trainer"] or f"the built-in engine, on {result.settings['device']}"
    return (
        f"{result.models_trained:,} model{'s' * (result.models_trained > 1)} trained in "
        f"{result.training_seconds:.1f} s by {trainer}. "
        f"Mean training accuracy {result.accuracy:.1%}."
    )


def sweep_rows(sweep: Any) -> list[list[str]]:
    varied = [
        name
        for name in ("batch_size", "epochs", "learning_rate", "sampling")
        if len({result.settings[name] for result in sweep.results}) > 1
    ]
    figures = "claimed ε", "measured ε", "ceiling", "poison size", "accuracy"
    rows = [["noise", "clip", *(name.replace("_", " ") for name in varied), "start", *figures]]
    for result in sweep.results:
        settings = result.settings
        run = (
            f"{settings['noise_multiplier']:.3g}",
            f"{settings['l2_norm_clip']:g}",
            *(str(settings[name]) for name in varied),
            start_of(result),
        )
        found = (
            number(result.claimed_epsilon),
            number(result.epsilon_lower, math.floor),
            number(result.epsilon_ceiling),
        )
        rows.append([*run, *found, str(result.evidence["poison_size"]), f"{result.accuracy:.1%}"])
    return rows


def sweep_note(sweep: Any) -> str:
    alpha = sweep.results[0].settings["alpha"]
    return (
        f"Each measured ε is a lower bound at α = {alpha:g}. The verdict shares that α among all "
        "of them. A low bound certifies nothing."
    )


def _check_headline(check: Any) -> str:
    leaks = sum(finding.leak for finding in check.findings)
    if leaks:
        return f"Violation: the trainer leaks in {leaks} way{'s' * (leaks > 1)}."
    if check.reason:
        return f"Inconclusive: {check.reason.rstrip('.')}."
    if check.findings:
        return "No leak found, but the trainer differs from its claim."
    ran = len(check.measurements) - len(check.not_run)
    return f"Passed: {ran} probes found nothing" + (
        f", and {len(check.not_run)} did not run." if check.not_run else "."
    )


def _table(rows: Any) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _paragraph(sentences: list[str]) -> str:
    return textwrap.fill(" ".join(sentences), _WIDTH, break_on_hyphens=False)


def render(report: Any) -> str:
    parts = [headline(report)]
    if notes := circumstances(report):
        parts.append(_paragraph(notes))
    if report.kind == "check":
        parts += [
            textwrap.fill(f"- {finding}", _WIDTH, subsequent_indent="  ")
            for finding in report.findings
        ]
        lines = [
            (
                line.probe,
                line.status,
                f"{line.claimed} → {line.measured}" if line.claimed else line.measured,
            )
            for line in report.measurements
        ]
        parts.append(_table([("probe", "status", "claimed → measured"), *lines]))
    elif report.kind == "sweep":
        parts += [_table(sweep_rows(report)), _paragraph([sweep_note(report)])]
    else:
        parts += [_table(figures(report)), _paragraph([evidence(report), *cautions(report)])]
        parts.append(_paragraph(threat_model(report)))
        if report.curve_based:
            parts.append(
                _paragraph(
                    ["With an assumption, and not part of the verdict:", *curve_notes(report)]
                )
            )
        if report.models_trained:
            parts.append(_paragraph([cost(report)]))
    return "\n\n".join(parts)
