"""What every probe works with."""

import dataclasses
import secrets
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from tfaudit.checker.base_adapter import ProbeJob, WeightChanges
from tfaudit.errors import TfauditError
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.samplers.base import Sampler

BATCH = 40
CLIP = 0.37
FAINT_NOISE = 1e-6  # Not 0, for which trainers take other paths.
TOLERANCE = 0.01  # For rounding, and for the small constants that trainers add to a norm.
_LEARNING_RATE = 0.3

T = TypeVar("T")
Values = np.ndarray | float


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a probe reports: claimed beside measured, and the likely cause if they disagree."""

    claimed: str
    measured: str
    cause: str | None = None
    leak: bool = True
    remedy: str = ""


class NotRunError(Exception):
    """The trainer refused a probe, or an earlier finding makes it unreadable."""


Adapter = Callable[[ProbeJob], WeightChanges]
ProbeFunction = Callable[["Checker"], Reading]


class Checker:
    """Trains probe models through one trainer, and holds what the probes have learned of it."""

    def __init__(self, adapter: Adapter, sampler: Sampler, seed: int | None = None) -> None:
        self._adapter, self.sampler = adapter, sampler
        self._seed = secrets.randbits(63) if seed is None else seed
        self._remembered: dict[object, object] = {}
        self.runs = 0
        self.refusals: list[str] = []
        self.test_alpha = 0.0  # One statistical test's share of α.
        self.tests_left = 0  # To the probe that is running.
        self.passed: set[ProbeFunction] = set()
        # Steps against the claim. Sums are divided by it, so that one fault gives one finding.
        self.step_factor: float | None = None
        self.even_steps = False
        self.own_clipping = False  # It clips in another way, with noise that may make up for it.
        self.compiled_mean = False  # It counts on `compile` to average the loss.

    def config(self, records: int) -> DPConfig:
        """One full batch with faint noise."""
        return DPConfig(CLIP, FAINT_NOISE, records, 1, _LEARNING_RATE, self.sampler.name, records)

    def train(self, model: str, x: np.ndarray, y: Values = 1, **settings: float) -> WeightChanges:
        """Trainable weights come back as the sum of all noisy gradients, in clip norms."""
        config = dataclasses.replace(self.config(len(x)), **settings)  # type: ignore[arg-type]
        x, y = x.astype(np.float32), np.broadcast_to(y, len(x)).astype(np.int32)
        self.runs += 1
        entropy = self._seed, self.runs
        changes = self._adapter(ProbeJob(model, x, y, config, entropy, self.compiled_mean))
        if changes.refusal:
            self.refusals.append(changes.refusal)
            lines = [line.strip() for line in changes.refusal.splitlines()]
            errors = [line for line in lines if "Error" in line.split(":")[0]]
            raise NotRunError(f"the trainer refused it: {(errors or lines)[-1][:160]}")
        unit = config.learning_rate * config.l2_norm_clip / config.batch_size
        unit *= self.step_factor or 1
        return changes._replace(trainable=[weight / unit for weight in changes.trainable])

    def total(self, model: str, x: np.ndarray, y: Values = 1, **settings: float) -> np.ndarray:
        """The same sums as one vector."""
        return np.concatenate(self.train(model, x, y, **settings).trainable)

    def once(self, measure: Callable[..., T], *arguments: float) -> T:
        """`measure(self, *arguments)`, remembered for all probes that read it."""
        if (key := (measure, arguments)) not in self._remembered:
            self._remembered[key] = measure(self, *arguments)
        return cast(T, self._remembered[key])

    def rejects(self, p_value: float) -> bool:
        """One statistical test. An undeclared one has no share of α, so it ends the check."""
        if self.tests_left < 1:
            raise TfauditError("A probe made more statistical tests than it declares in PROBES.")
        self.tests_left -= 1
        return bool(p_value < self.test_alpha)


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def near(value: Values, expected: Values, tolerance: float = TOLERANCE) -> bool:
    return bool(np.all(np.abs(value - expected) <= tolerance * np.abs(expected)))
