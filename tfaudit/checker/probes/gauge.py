"""What the probes share: running one, reading it in clip norms, and recording the outcome."""

import dataclasses
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfaudit.checker.keras_adapter import Moved, ProbeJob
from tfaudit.mechanism.config import DPConfig

BATCH = 40
CLIP = 0.37
FAINT_NOISE = 1e-6  # Not 0, for which trainers take other paths.
TOLERANCE = 0.01  # For rounding, and for the small constants that trainers add to a norm.
_LEARNING_RATE = 0.3
_STATISTICAL_TESTS = 24  # At most this many p-values are looked at in one check.


class Reading(NamedTuple):
    """What a probe reports: claimed beside measured, and the likely cause if they disagree."""

    claimed: str
    measured: str
    cause: str | None = None
    leak: bool = True
    remedy: str = ""


class NotRunError(Exception):
    """The trainer refused a probe, or an earlier finding makes it unreadable."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason)
        self.traceback = traceback


@dataclasses.dataclass
class Gauge:
    """Runs probes through one trainer, and remembers what they have shown.

    Attributes:
        scale: how long the trainer's steps are, against the claim. Readings are divided by it,
            so that one fault gives one finding.
        compiled_mean: whether the loss gives `compile` the batch's mean.
        passed: the probes that have found nothing so far.
        kept: runs that several probes read.
    """

    train: Callable[[ProbeJob], Moved]
    sampling: str
    alpha: float
    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(63))
    scale: float = 1.0
    compiled_mean: bool = False
    passed: set[str] = dataclasses.field(default_factory=set)
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_trained: bool = False
    _runs: int = 0

    def run(self, model: str, x: np.ndarray, y: Any = 1, **settings: Any) -> Moved:
        """One full batch with faint noise, unless `settings` differ. Trainable weights come back
        as the sum of all noisy gradients, in clip norms."""
        usual = DPConfig(CLIP, FAINT_NOISE, len(x), 1, _LEARNING_RATE, self.sampling, len(x))
        config = dataclasses.replace(usual, **settings)
        labels = np.broadcast_to(y, len(x)).astype(np.int32)
        self._runs += 1
        entropy = self.seed, self._runs
        moved = self.train(
            ProbeJob(model, x.astype(np.float32), labels, config, entropy, self.compiled_mean)
        )
        if moved.refusal:
            lines = [line.strip() for line in moved.refusal.splitlines()]
            reason = next(
                (line for line in reversed(lines) if "Error" in line.split(":")[0]), lines[-1]
            )
            raise NotRunError(f"the trainer refused it: {reason[:160]}", moved.refusal)
        self.has_trained = True
        unit = config.learning_rate * config.l2_norm_clip / config.batch_size * self.scale
        return moved._replace(trainable=[weight / unit for weight in moved.trainable])

    def total(self, model: str, x: np.ndarray, y: Any = 1, **settings: Any) -> np.ndarray:
        return np.concatenate(self.run(model, x, y, **settings).trainable)

    def needs(self, *probes: str) -> None:
        for probe in probes:
            if probe not in self.passed:
                raise NotRunError(f"it cannot be read unless the {probe} probe passes")

    def needs_scale(self) -> None:
        if "scale" not in self.kept:
            raise NotRunError("it cannot be read unless the size of a step is known")

    def rejects(self, p_value: float) -> bool:
        """All probes share one α."""
        return bool(p_value < self.alpha / _STATISTICAL_TESTS)


def require_faint(empty_weights: np.ndarray, limit: float) -> None:
    """Exact readings need the noise to have been as faint as was asked."""
    if not 8 * np.sqrt(np.mean(empty_weights**2)) <= limit:
        raise NotRunError("the trainer added far more noise than it was asked for")


def near(value: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    return bool(np.all(np.abs(value - expected) <= tolerance * np.abs(expected)))
