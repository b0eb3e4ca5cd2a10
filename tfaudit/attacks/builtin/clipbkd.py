"""ClipBKD: a poison where clean data has the least say, so that clipping cannot hide it."""

import dataclasses
import functools

import numpy as np

from tfaudit.attacks import base
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, Candidate, ValidRange
from tfaudit.mechanism.neighbours import Change, Neighbours
from tfaudit.trials.jobs import Query

_TUNED_NORMS = (1.0, 0.35, 4.0)


@dataclasses.dataclass(frozen=True)
class ClipBKD(Attack):
    """The poison lies along the right singular vector of the data's smallest singular value.

    Behind frozen layers the direction is found among their features, and an input is optimised
    to reach it. The score is the poison label's logit at the poison, less its logit at 0.

    Attributes:
        tune: whether calibration also picks the norm and the label, and fits the score. Without
            it this is the attack of Jagielski et al.: a typical norm and the least likely label.
        valid_range: (low, high) that every value of the poison stays within.
    """

    name = "clipbkd"
    tune: bool = True
    valid_range: ValidRange = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "valid_range", base.checked_range(self.valid_range))

    def plan(self, view: AttackerView, context: AttackContext) -> list[Candidate]:
        size, norms = context.size, _TUNED_NORMS if self.tune else (1.0,)
        points = view.quiet_inputs(1, norms, self.valid_range)[:, 0]
        slots = context.rng.choice(len(view.x), size, replace=False)
        candidates = []
        for norm, point, logits in zip(norms, points, context.clean_logits(points), strict=True):
            queries = np.concatenate([point[None], view.origin(self.valid_range)])
            for label, rival in self._labels(np.argsort(logits).tolist(), context.neighbours):
                candidates.append(
                    Candidate(
                        Change(slots, np.repeat(point[None], size, 0), np.full(size, label)),
                        np.full(size, rival),
                        Query(queries, base.contrast([1, -1], len(logits), label, rival)),
                        functools.partial(_lift, label=label),
                        {"relative_norm": norm, "label": view.classes[label]},
                        unit=norm * view.typical_norm,
                    )
                )
        return candidates

    def _labels(self, ranking: list[int], neighbours: Neighbours) -> list[tuple[int, int]]:
        """(label, rival) pairs, from the classes ordered least likely first."""
        pairs = [(ranking[0], ranking[-1])]
        if self.tune and len(ranking) > 2:
            pairs.append((ranking[-2], ranking[-1]))
        elif self.tune and not neighbours.flips:
            pairs.append((ranking[-1], ranking[0]))
        return pairs


def _lift(logits: np.ndarray, label: int) -> float:
    return float(logits[0, label] - logits[1, label])
