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
_SIGHTS = {
    "weights": "the final model's weights",
    "outputs": "the final model's outputs only",
    "checkpoints": "the weights after every step",
}


def held_to_dpsgd(audit: AuditResult) -> bool:
    """Unless only ε is claimed. Results of 0.2.0 do not say, and always spoke of DP-SGD."""
    return audit.stated.get("claims") != "epsilon"


def unsupported(audit: AuditResult) -> str:
    """The warning that the noise is too small for the claim, where that applies."""
    noise = audit.stated.get("noise_multiplier")
    if noise is None or not held_to_dpsgd(audit):
        return ""
    return unsupported_claim(audit.claimed_epsilon, audit.epsilon_upper, noise)


def start_of(audit: AuditResult) -> str:
    return audit.stated["init"] if audit.settings["model"] else "trainer's"


def circumstances(audits: Sequence[AuditResult], holds_records: bool) -> Paragraph:
    """Where the audits were not what their reader may take them for."""
    notes = []
    if reused := sum(audit.models_reused for audit in audits):
        total = sum(audit.models_trained for audit in audits)
        notes.append(f"{reused:,} of the {total:,} models were reused from an earlier run.")
    for audit in audits:
        if audit.compiled_with:
            notes.append(compiled.sentence(audit.compiled_with, audit.stated["learning_rate"]))
        notes.append(unsupported(audit))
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
    sees = _SIGHTS[str(first.settings["access"])]
    return (
        f"Attack: {first.settings['attack']}. Of the two data sets, {difference}. {starts} "
        f"The attacker knows the other records, and sees {sees}."
    )


def threat_model(words: str = "", aside: str = "") -> Paragraph:
    aside = f"{aside} The lower bound assumes nothing about the trainer.".lstrip()
    return Paragraph(words, aside, heading="Threat model and assumptions")


def cost(result: AuditResult) -> Paragraph:
    if not (count := result.models_trained):
        return Paragraph()
    trainer = result.settings["trainer"] or f"the built-in engine, on {result.settings['device']}"
    models = f"{count:,} model{'s' * (count > 1)}"
    words = f"{models} trained in {result.training_seconds:.1f} s by {trainer}."
    accuracy = "" if result.accuracy is None else f"Mean training accuracy {result.accuracy:.1%}."
    return Paragraph(words, accuracy, heading="The models")
