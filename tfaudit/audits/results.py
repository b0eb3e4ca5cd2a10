"""What an audit found."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import TypedDict, cast

import numpy as np

from tfaudit.audits import verdicts
from tfaudit.audits.evidence import Evidence, PairedHits

_LIBRARIES = ("tfaudit", "tensorflow", "keras", "numpy", "scipy", "dp-accounting")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            found.setdefault(name, installed.version)
    return found


def unsupported_claim(claim: float, promised: float, noise_multiplier: float) -> str:
    """A warning if not even correct DP-SGD is promised to meet the claim; else nothing."""
    if promised <= 1.01 * claim:  # People round their claims.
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
        return verdicts.of_audit(self.epsilon_lower, self.claimed_epsilon)

    def without_poison(self, unit: float) -> "AuditResult":
        """With no word of the poison's label or norm, even in the size of the scores."""
        hits = cast(PairedHits, self.evidence)
        return dataclasses.replace(
            self,
            evidence=dataclasses.replace(hits, poison={}, threshold=hits.threshold / unit),
            scores_with=[score / unit for score in self.scores_with],
            scores_without=[score / unit for score in self.scores_without],
        )
