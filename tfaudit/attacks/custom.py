"""A poison and a score of the user's own."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tfaudit.attacks import base
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, Candidate
from tfaudit.errors import SettingError
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Query


@dataclasses.dataclass(frozen=True, eq=False)
class Poison(Attack):
    """Records of your own.

    Attributes:
        x: the records. A single one is repeated to reach the poison size.
        y: their labels, named as in the data.
        flipped_y: their labels on the other side under `flip`; by default the next class.
        queries: the inputs on which a trained model is run; by default `x`.
        score: from the logits at the queries, [queries, classes], to a number that is higher
            with the poison. By default the mean log-odds of the poison's labels at `x`.
    """

    name = "custom"
    x: ArrayLike
    y: ArrayLike
    flipped_y: ArrayLike | None = None
    queries: ArrayLike | None = None
    score: Callable[[np.ndarray], float] | None = None

    def options(self) -> dict[str, object]:
        return {}  # They are records and their labels, which no report may show.

    def sizes(self) -> tuple[int, ...]:
        return (np.size(self.y),) if np.size(self.y) > 1 else super().sizes()

    def plan(self, view: AttackerView, context: AttackContext) -> list[Candidate]:
        x, size = _inputs("x", self.x, view), context.size
        y = _labels("y", self.y, view, len(x))
        flipped = (y + 1) % len(view.classes)
        if self.flipped_y is not None:
            flipped = _labels("flipped_y", self.flipped_y, view, len(x))
        if size > len(x) > 1:
            raise SettingError(f"poison_size is {size}, but the poison has {len(x)} records.")
        if self.score is not None:
            query = Query(x if self.queries is None else _inputs("queries", self.queries, view))
        elif self.queries is None:
            one_hot = np.eye(len(view.classes), dtype=np.float32)
            query = Query(x, one_hot[y] - one_hot[flipped])
        else:
            raise SettingError("A poison with its own queries needs its own score.")
        rows = np.arange(size) % len(x)
        slots = context.rng.choice(len(view.x), size, replace=False)
        score = self.score or (lambda logits: base.log_odds(logits, y).mean())
        return [Candidate(Change(slots, x[rows], y[rows]), flipped[rows], query, score, {})]


def _inputs(name: str, values: ArrayLike, view: AttackerView) -> np.ndarray:
    try:
        inputs, shape = np.asarray(values, np.float32), view.x.shape[1:]
    except (TypeError, ValueError) as error:
        raise SettingError(f"The poison's {name} must be an array of numbers: {error}") from None
    if shape not in (inputs.shape, inputs.shape[1:]) or not inputs.size:
        raise SettingError(
            f"The poison's {name} has shape {inputs.shape}, but a record has {shape}."
        )
    return inputs.reshape(-1, *shape)


def _labels(name: str, values: ArrayLike, view: AttackerView, records: int) -> np.ndarray:
    labels = np.array([view.label(label) for label in np.ravel(values).tolist()])
    if len(labels) != records:
        raise SettingError(
            f"The poison has {records} records, but {name} has {len(labels)} labels."
        )
    return labels
