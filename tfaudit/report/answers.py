"""What a reviewer asks first: why this verdict, what would have been caught, and what to do."""

import math
from collections.abc import Iterator

from tfaudit.audits import verdicts
from tfaudit.audits.results import AuditResult, Scrutiny
from tfaudit.audits.verdicts import Doubt
from tfaudit.report import training
from tfaudit.report.document import Answer, number
from tfaudit.trials import stopping

_ACCOUNTANT = "the accountant (the formula that gives ε from the training's settings)"
_DPSGD = (
    "DP-SGD trains on random batches, cuts each record's gradient down to the clip norm, and adds "
    "noise that hides it."
)
_GO_ON = "Run it again with the same output_dir, and it goes on."
_FIT_THE_NOISE = "Train with the noise that tfaudit.calibrate_noise gives, or claim a higher ε."
_DOUBTS = {
    Doubt.NO_CLAIM: "No finite ε is claimed, so there is nothing to refute.",
    Doubt.UNSUPPORTED_CLAIM: (
        f"Nothing was refuted, but {_ACCOUNTANT} does not support the claim with this noise."
    ),
    Doubt.SHARED_RANDOMNESS: (
        "The models share their randomness, so many of them tell no more than one."
    ),
    Doubt.MOSTLY_NAN: "Most models ended in NaN, and those all look alike.",
    Doubt.NO_CONTROLS: (
        "The last few models, with less noise, did not run. Without them the audit cannot tell "
        "whether it would have caught a trainer that adds no noise."
    ),
    Doubt.UNMOVED_CONTROLS: (
        "Asked for a tenth of the noise, the trainer leaked no more. Either its noise does not "
        "follow config.noise_multiplier, or other randomness hides the canaries, and would hide "
        "missing noise too."
    ),
    Doubt.TOO_WEAK: "This audit would not have caught even a trainer that adds no noise.",
}
_STOPS = {
    stopping.REFUTED: "The audit stopped early, once it had found the fault.",
    stopping.OUT_OF_TIME: "The audit stopped when its time ran out. Its figures still hold.",
    stopping.INTERRUPTED: "The audit was interrupted. Its figures still hold.",
}


def why_it_stopped(audit: AuditResult) -> str:
    return _STOPS.get(audit.scrutiny.stopped, "") if audit.scrutiny else ""


def finding(audit: AuditResult) -> Answer:
    """What was caught; or why nothing could be; or what would have been."""
    if audit.verdict in verdicts.ACCUSING:
        chance = f"A correct trainer is accused with a chance of at most {audit.stated['alpha']:g}."
        aside = f"{_DPSGD * audit.claims_mechanism} {chance}"
        return Answer("Caught", " ".join(_caught(audit)), aside, heading="What was caught")
    if doubt := verdicts.doubt_about(audit):
        return Answer("Why", _DOUBTS[doubt], heading="Why there is no answer")
    heading, scrutiny = "What would have been caught", audit.scrutiny
    if scrutiny is None or scrutiny.noise_caught is None:
        words = "This result does not say how large a fault it would have caught."
        return Answer("Would catch", words, heading=heading)
    words = " ".join(_would_catch(audit, scrutiny, scrutiny.noise_caught))
    aside = "Such a fault is caught 4 times in 5, by an estimate from this audit's own scores."
    return Answer(
        "Would catch", words, f"{aside} {_DPSGD * audit.claims_mechanism}", heading=heading
    )


def _fired(audit: AuditResult) -> tuple[bool, bool]:
    """The curve test, and the sampler test."""
    found, alpha = audit.scrutiny or Scrutiny(), audit.stated["alpha"]
    curve, sampler = (p is not None and p <= alpha for p in (found.curve_p, found.sampler_p))
    return curve, sampler


def _caught(audit: AuditResult) -> Iterator[str]:
    curve, sampler = _fired(audit)
    if audit.verdict == verdicts.VIOLATION:
        yield "The attack recognised planted records more often than the claimed ε allows."
    if curve:
        yield "The curve test fired: the models leak more than DP-SGD with the stated settings can."
        yield "Look for too little noise, too wide a clip, too high a sampling rate or too many"
        yield "steps."
    if sampler:
        yield "The sampler test fired: the batches are not Poisson samples, in which each record"
        yield "joins by its own coin. Shuffling is the usual cause."
    if audit.verdict == verdicts.NOT_AS_CLAIMED:
        yield "So the claimed ε was computed for some other training. Whether the true ε exceeds it"
        yield "is not proven."


def _would_catch(audit: AuditResult, scrutiny: Scrutiny, share: float) -> Iterator[str]:
    times = number(1 / share, math.ceil) if share else "several"
    if not audit.claims_mechanism:
        yield f"A leak {times} times as strong as this trainer's, or more. Whether missing noise"
        yield "makes it that strong was not tested."
    elif not share:
        yield "Only a trainer that adds no noise at all."
    else:
        yield f"Noise {1 - share:.0%} too small, or more."
        if scrutiny.wide_clip_caught:
            yield f"Likewise a clip norm {times} times too large."
    if audit.claims_mechanism:
        shuffling = "batches that are shuffled, not drawn by a coin for each record (Poisson)"
        yield {
            True: f"Also {shuffling}.",
            False: f"It may have missed {shuffling}.",
            None: "How batches are drawn was not tested.",
        }[scrutiny.shuffling_caught]


def next_step(audit: AuditResult) -> Answer:
    if audit.verdict in verdicts.ACCUSING:
        steps = _after_failing(audit)
    elif doubt := verdicts.doubt_about(audit):
        steps = _to_settle(doubt, audit)
    else:
        steps = _after_passing(audit)
    return Answer("Next", " ".join(steps), heading="What to do next")


def _after_failing(audit: AuditResult) -> Iterator[str]:
    yield "Do not release models under this claim."
    settings = audit.settings
    if training.unsupported(audit):
        yield _FIT_THE_NOISE
    if _fired(audit)[1]:
        yield 'Draw Poisson batches, or account for shuffling with sampling="shuffle".'
    if settings.get("trainer") and settings.get("model") and training.held_to_dpsgd(audit):
        yield "python -m tfaudit.check probes the trainer for the cause."
    elif audit.claims_mechanism and settings.get("trainer"):
        yield "Compare the trainer's noise, clipping and batches with its config."
    yield "Fix the training or the claim, and audit again."
    if audit.verdict == verdicts.NOT_AS_CLAIMED:
        if audit.scrutiny and audit.scrutiny.stopped == stopping.REFUTED:
            yield "With stop_early=False it goes on, and may prove a violation."
        yield 'If the training is not meant to be this DP-SGD, use claims="epsilon".'


def _after_passing(audit: AuditResult) -> Iterator[str]:
    if math.isinf(audit.claimed_epsilon):
        yield "State a claim with claimed_epsilon."
        return
    yield "Keep this report, and audit again when the training changes. A pass certifies nothing:"
    yield "a smaller fault, or a better attack, may exist."
    yield _GO_ON if audit.interrupted else "More trials (models) catch smaller faults."


def _to_settle(doubt: Doubt, audit: AuditResult) -> Iterator[str]:
    if doubt is Doubt.NO_CLAIM:
        yield "Train with noise, or state a claim with claimed_epsilon."
    elif doubt is Doubt.UNSUPPORTED_CLAIM:
        yield _FIT_THE_NOISE
        yield 'If the trainer is not this DP-SGD, use claims="epsilon".'
    elif doubt is Doubt.SHARED_RANDOMNESS:
        yield "Draw the trainer's noise and batches from config.seed, or from the system, and never"
        yield "from the clock or a seed that trials share."
    elif doubt is Doubt.MOSTLY_NAN:
        yield "Make the training converge, for example with a lower learning rate, and audit again."
    elif doubt is Doubt.UNMOVED_CONTROLS:
        yield "Let the trainer take its noise from config.noise_multiplier, and start from fixed"
        yield 'weights. If it is not DP-SGD as the config says, use claims="epsilon".'
    else:
        yield from _to_strengthen(audit)


def _to_strengthen(audit: AuditResult) -> Iterator[str]:
    stopped = audit.scrutiny and audit.scrutiny.stopped
    if audit.interrupted:
        yield _GO_ON
    elif stopped == stopping.OUT_OF_TIME:
        yield "Allow a larger time_budget."
    yield from audit.evidence.remedies()
    if audit.settings.get("init") == "random":
        yield 'Let every model start from the same weights, with init="fixed".'
    if audit.settings.get("trainer") and not audit.settings["model"]:
        yield "If the trainer starts from random weights, give it a fixed start."
    if audit.settings.get("trainer") and audit.settings["model"]:
        yield "python -m tfaudit.check reads the trainer's noise and clipping directly."
    if not training.held_to_dpsgd(audit):
        yield 'If the trainer is the config\'s DP-SGD, claims="mechanism" is a sharper test.'
