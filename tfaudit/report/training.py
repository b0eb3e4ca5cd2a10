"""How the models of one audit, or of a sweep's, were trained and attacked: in words."""

from collections.abc import Sequence

from tfaudit.audits import compiled
from tfaudit.audits.results import AuditResult, unsupported_claim
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.report.document import Paragraph

_STARTS = {
    "fixed": "Every model starts from the same weights, which the attacker knows.",
    "random": "Every model starts from fresh random weights, which the attacker does not know.",
    "known": "Every model starts from fresh random weights, which the attacker knows.",
    "crafted": "Every model starts from weights that the attacker crafted.",
}


def start_of(audit: AuditResult) -> str:
    return audit.stated["init"] if audit.settings["model"] else "trainer's"


def circumstances(audits: Sequence[AuditResult], holds_records: bool) -> Paragraph:
    """Where the audits were not what their reader may take them for."""
    notes = []
    if reused := sum(audit.models_reused for audit in audits):
        total = sum(audit.models_trained for audit in audits)
        notes.append(f"{reused:,} of the {total:,} models were reused from an earlier run.")
    for audit in audits:
        settings = audit.stated
        if audit.compiled_with:
            notes.append(compiled.sentence(audit.compiled_with, settings["learning_rate"]))
        claim, noise = audit.claimed_epsilon, settings["noise_multiplier"]
        notes.append(unsupported_claim(claim, audit.epsilon_upper, noise))
    if holds_records:
        notes.append("Your records may be read from this result or its folder: do not pass it on.")
    return Paragraph(" ".join(filter(None, dict.fromkeys(notes))), style="warning")


def own_data(audit: AuditResult, holds_records: bool) -> Paragraph:
    words = "These figures come from your own data and are not differentially private."
    if not holds_records:
        words += " No record, poison or class name is shown here or stored with this result,"
        words += " but for what your own settings name."
    own = audit.settings.get("public_data") is False
    return Paragraph(aside=words if own else "", style="quiet")


def attacker(audits: Sequence[AuditResult]) -> str:
    first, inits = audits[0], dict.fromkeys(map(start_of, audits))
    records = first.evidence.difference([audit.evidence.poison_size for audit in audits])
    difference = neighbours_named(first.stated["neighbours"]).difference.format(records)
    starts = "The trainer chooses its own start."
    if first.settings["model"]:
        starts = " ".join(f"{i.title()} start: " * (len(inits) > 1) + _STARTS[i] for i in inits)
    sees = "weights" if first.settings["access"] == "weights" else "outputs only"
    return (
        f"Attack: {first.settings['attack']}. Of the two data sets, {difference}. {starts} "
        f"The attacker knows the other records, and sees the final model's {sees}."
    )


def threat_model(words: str = "", aside: str = "") -> Paragraph:
    aside = f"{aside} The lower bound assumes nothing about the trainer.".lstrip()
    return Paragraph(words, aside, heading="Threat model and assumptions")


def cost(result: AuditResult) -> str:
    trainer = result.settings["trainer"] or f"the built-in engine, on {result.settings['device']}"
    return (
        f"{result.models_trained:,} model{'s' * (result.models_trained > 1)} trained in "
        f"{result.training_seconds:.1f} s by {trainer}. "
        f"Mean training accuracy {result.accuracy:.1%}."
    )
