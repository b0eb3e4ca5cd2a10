"""What an audit found."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Mapping
from typing import TypedDict, cast

import numpy as np

from tfaudit.audits import verdicts
from tfaudit.audits.evidence import Evidence, PairedHits
from tfaudit.trials.stopping import INTERRUPTED

_LIBRARIES = ("tfaudit", "tensorflow", "keras", "numpy", "scipy", "dp-accounting")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            found.setdefault(name, installed.version)
    return found


def unsupported_claim(claim: float, promised: float, noise_multiplier: float) -> str:
    """A warning if not even correct DP-SGD is promised to meet the claim; else nothing."""
    if verdicts.is_supported(claim, promised):
        return ""
    return (
        f"The noise multiplier {noise_multiplier:.3g} is too small for the claim ε = {claim:.3g}: "
        f"the accountant promises only {promised:.3g}, so a correct trainer may violate it too. "
        "tfaudit.calibrate_noise gives the noise that the claim needs."
    )


class StatedSettings(TypedDict, total=False):
    """The types of those of a result's settings that are computed with."""

    alpha: float
    delta: float
    neighbours: str
    sampling: str
    noise_multiplier: float
    learning_rate: float
    poison_size: list[int] | None
    init: str
    claims: str


@dataclasses.dataclass(frozen=True)
class Scrutiny:
    """What an audit's tests found, and what they would have caught.

    A p-value is the least α at which its test accuses, with α's sharing allowed for. It is None
    for a test that was not made.

    Attributes:
        claim_p: of the test of the claimed ε.
        curve_p: of the test of the accountant's whole trade-off curve.
        sampler_p: of the test that batches are Poisson samples.
        signal: the deviations between the scores with a poison and without it.
        noise_caught: a trainer with at most this share of the audited one's noise would have been
            caught, 4 times in 5. None if not even one without noise; or if this one was.
        shuffling_caught: the same for one that shuffles. None if the sampler was not tested.
        stopped: "refuted", "out of time" or "interrupted" if it ended before its last trial.
        wide_clip_caught: whether the same is known of a clip norm 1/`noise_caught` times too wide.
        controls: "missing" if the models with less noise did not run, and "unmoved" if a trainer's
            showed no more than its others.
    """

    claim_p: float = 1.0
    curve_p: float | None = None
    sampler_p: float | None = None
    signal: float | None = None
    noise_caught: float | None = None
    shuffling_caught: bool | None = None
    stopped: str = ""
    wide_clip_caught: bool = False
    controls: str = ""

    @property
    def mechanism_p(self) -> float:
        return min((p for p in (self.curve_p, self.sampler_p) if p is not None), default=1.0)


@dataclasses.dataclass(frozen=True, repr=False)
class AuditResult(verdicts.Judged):
    """The figures of one audit, and what they rest on.

    Attributes:
        epsilon_lower: wrong with probability at most α, whatever the trainer does.
        epsilon_upper: the accountant's ε for the same neighbours and sampler; may be inf.
        epsilon_ceiling: what a perfect attack would have proven with these trials and poison size.
        claimed_epsilon: what the verdict is about.
        evidence: the counts behind `epsilon_lower`.
        curve_based: figures that assume a shape of trade-off curve. They decide no verdict.
        accuracy: the models' mean accuracy on a sample of the training data.
        poison: its first record, if it may be shown.
        holds_records: whether it, or its stored trials, may give away a user's own records.
        models_trained: all that the audit rests on, of which `models_reused` were stored earlier.
        compiled_with: the model's own "optimizer" and "loss", each if the audit used another.
        training_seconds: wall-clock time, without compiling.
        scrutiny: None where scores from elsewhere could have refuted their claim, or have none;
            and in results of release 0.2.0.
    """

    epsilon_lower: float
    epsilon_upper: float
    epsilon_ceiling: float
    claimed_epsilon: float
    evidence: Evidence
    curve_based: dict[str, float]
    scores_with: list[float]
    scores_without: list[float]
    accuracy: float | None = None
    poison: list[object] | None = None
    models_trained: int = 0
    training_seconds: float = 0.0
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)
    command: str = ""
    holds_records: bool = False
    models_reused: int = 0
    compiled_with: dict[str, str] = dataclasses.field(default_factory=dict)
    scrutiny: Scrutiny | None = None

    @property
    def kind(self) -> str:
        return self.evidence.kind

    @property
    def stated(self) -> StatedSettings:
        return cast(StatedSettings, self.settings)

    @property
    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.scores_with, float), np.asarray(self.scores_without, float)

    @property
    def verdict(self) -> str:
        return verdicts.of_audit(self)

    @property
    def is_mostly_broken(self) -> bool:
        """Whether most models ended in NaN."""
        return 2 * self.evidence.broken_models > (
            self.evidence.models_counted or self.models_trained or math.inf
        )

    @property
    def interrupted(self) -> bool:
        return bool(self.scrutiny and self.scrutiny.stopped == INTERRUPTED)

    @property
    def claims_mechanism(self) -> bool:
        """Whether the trainer is held to the config's DP-SGD, and not only to an ε."""
        return self.stated.get("claims") == "mechanism"

    def without_poison(self, unit: float) -> "AuditResult":
        """With no word of the poison's label or norm, even in the size of the scores."""
        hits = cast(PairedHits, self.evidence)
        return dataclasses.replace(
            self,
            evidence=dataclasses.replace(hits, poison={}, threshold=hits.threshold / unit),
            scores_with=[score / unit for score in self.scores_with],
            scores_without=[score / unit for score in self.scores_without],
        )
