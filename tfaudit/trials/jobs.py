"""What is sent to whoever trains, and what comes back. NumPy only."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.base import Task
from tfaudit.trials.backends.keras_state import KerasState, Likeness

ACCURACY_RECORDS = 256


@dataclasses.dataclass(frozen=True)
class TrainingSetup:
    """What is audited. It is sent once to each worker.

    Attributes:
        build_model: None where the trainer takes arrays and returns a predict function.
        weights: the model as it was first built, so that every worker has the same start.
        trainer: None for the built-in engine.
        keras_state: what a worker must share with this process to build the same model.
        likeness: tells whether it did.
        optimizer: the engine's, as Keras serializes it. By default SGD at the config's rate.
        candidates: the inputs of a canary pool. Jobs name them by row, so they travel only once.
    """

    x: np.ndarray
    y: np.ndarray
    task: Task
    build_model: Callable[[], Any] | None = None
    weights: list[np.ndarray] | None = None
    trainer: Callable[..., Any] | None = None
    keras_state: KerasState | None = None
    likeness: Likeness | None = None
    optimizer: dict[str, Any] | None = None
    candidates: np.ndarray | None = None

    @property
    def accuracy_rows(self) -> np.ndarray:
        """The records on which accuracy is taken: evenly spread, since data may be sorted."""
        return np.linspace(0, len(self.x) - 1, min(len(self.x), ACCURACY_RECORDS)).astype(int)


class Start(NamedTuple):
    """Where training starts. `trainable` replaces the weights as built; `fresh` redraws them."""

    fresh: bool = False
    scale: float = 1.0
    known: bool = True
    trainable: list[np.ndarray] | None = None


class StepQuery(NamedTuple):
    """Asks what the single steps say of a pool's candidates, beyond the final model.

    Attributes:
        rivals: rows of candidates whose scores are compared, each as `input * classes + label`.
        copies: how many records a member is.
    """

    rivals: np.ndarray
    copies: int


class Query(NamedTuple):
    """What is read from a trained model.

    Attributes:
        queries: inputs whose logits are wanted.
        contrast: weights on those logits. The weights' change along its gradient is wanted.
        coordinates: positions among all trainable weights whose change is wanted.
        candidates: whether the logits of all the setup's candidates are wanted, and not only those
            of the `queries`, which are then the first few.
        steps: what is wanted from the checkpoints.
    """

    queries: np.ndarray
    contrast: np.ndarray | None = None
    coordinates: np.ndarray | None = None
    candidates: bool = False
    steps: StepQuery | None = None


@dataclasses.dataclass(frozen=True)
class Arm:
    """One data set and one way to train on it. Its trials differ by chance alone.

    `pushes` holds -1, 0 or 1 for each of the query's coordinates: a record whose gradient is
    that many clip norms there, and zero elsewhere.
    """

    name: str
    config: DPConfig
    start: Start
    change: Change
    query: Query
    pushes: np.ndarray | None = None


class Deal(NamedTuple):
    """The candidates that join one trial: each one's slot, its row among them, and its label."""

    slots: np.ndarray
    rows: np.ndarray
    y: np.ndarray


class Job(NamedTuple):
    """Some trials of one arm. Each draws all its randomness from (*entropy, trial).

    `deals` has one for each trial, if any. It overrides the arm's change.
    """

    arm: Arm
    entropy: tuple[int, ...]
    trials: tuple[int, ...]
    deals: tuple[Deal, ...] = ()

    def dealt(self) -> list[Deal | None]:
        return list(self.deals or [None] * len(self.trials))

    def rngs(self) -> list[np.random.Generator]:
        return [np.random.default_rng([*self.entropy, trial]) for trial in self.trials]


class Observation(NamedTuple):
    """What a query read from one model. It holds none of the trial's randomness.

    `digest` tells trials of a user's trainer that repeat each other bit for bit. It covers the
    trained weights, or all that a predict function returned. Its 48 bits fit a float64.

    `remainders` answers a `StepQuery`: for each input and label, what the checkpoints add to the
    final model's score, in deviations of that score.
    """

    logits: np.ndarray
    accuracy: float
    start_logits: np.ndarray | None = None
    weight_changes: np.ndarray | None = None
    digest: int | None = None
    remainders: np.ndarray | None = None


class FinishedJob(NamedTuple):
    """A finished job. `seconds` leaves out compiling."""

    observations: list[Observation]
    seconds: float
    device: str
