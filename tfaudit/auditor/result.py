"""What an audit found."""

import dataclasses
import importlib.metadata
import platform
from typing import Any

VIOLATION = "violation"
NO_VIOLATION = "no violation found"

_LIBRARIES = ("tfaudit", "tensorflow", "keras", "numpy", "scipy", "dp-accounting")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            found.setdefault(name, installed.version)
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The figures of one audit, and what they rest on.

    Attributes:
        kind: "paired", "one run" or "scores".
        epsilon_lower: wrong with probability at most α, whatever the trainer does.
        epsilon_upper: the accountant's ε for the same neighbours and sampler; may be inf.
        epsilon_ceiling: what a perfect attack would have proven with these trials.
        claimed_epsilon: what the verdict is about.
        evidence: the counts behind `epsilon_lower`.
        curve_based: figures that assume a shape of trade-off curve. They decide no verdict.
        accuracy: the models' mean accuracy on a sample of the training data.
        poison: its first record, if it may be shown.
        training_seconds: wall-clock time, without compiling.
    """

    kind: str
    epsilon_lower: float
    epsilon_upper: float
    epsilon_ceiling: float
    claimed_epsilon: float
    evidence: dict[str, Any]
    curve_based: dict[str, Any]
    scores_with: list[float]
    scores_without: list[float]
    accuracy: float | None = None
    poison: list[Any] | None = None
    models_trained: int = 0
    training_seconds: float = 0.0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)
    command: str = ""

    @property
    def verdict(self) -> str:
        return VIOLATION if self.epsilon_lower > self.claimed_epsilon else NO_VIOLATION
