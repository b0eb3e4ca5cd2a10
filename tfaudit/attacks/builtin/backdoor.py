"""The backdoor: real records with a bright trigger and a wrong label."""

import dataclasses
import math

import numpy as np

from tfaudit.attacks import base
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, Candidate, ValidRange
from tfaudit.errors import SettingError, require_count
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Query

_TEST_RECORDS = 128


@dataclasses.dataclass(frozen=True)
class Backdoor(Attack):
    """Records get a white corner and the target label. The score is minus the loss of that label
    on other records with the trigger.

    Attributes:
        label: the target class; by default the last.
        trigger_size: the corner's side. Flat inputs get this many squared leading features.
        valid_range: white is its upper end; by default, the data's largest value.
    """

    name = "backdoor"
    label: str | int | None = None
    trigger_size: int = 5
    valid_range: ValidRange = None

    def __post_init__(self) -> None:
        require_count("trigger_size", self.trigger_size)
        object.__setattr__(self, "valid_range", base.checked_range(self.valid_range))

    def stamp(self, inputs: np.ndarray, white: float) -> np.ndarray:
        """A copy with the trigger, which covers at most half of each side."""
        stamped = inputs.copy()
        sides = inputs.shape[1:3]
        reach = self.trigger_size ** (2 // len(sides))
        stamped[(slice(None), *(slice(min(reach, math.ceil(side / 2))) for side in sides))] = white
        return stamped

    def plan(self, view: AttackerView, context: AttackContext) -> list[Candidate]:
        size = context.size
        view.require_continuous_inputs()
        label = int(view.y.max()) if self.label is None else view.label(self.label)
        others = context.rng.permutation(np.flatnonzero(view.y != label))
        if len(others) < size:
            raise SettingError(f"A backdoor of {size} needs as many records outside its class.")
        slots, tested = others[:size], others[: max(size, _TEST_RECORDS)]
        white = self.valid_range[1] if self.valid_range else float(view.x.max())
        queries = self.stamp(view.x[tested], white)
        rival = int(view.y[slots[0]])
        weights = [1 / len(queries)] * len(queries)
        return [
            Candidate(
                Change(slots, queries[:size], np.full(size, label)),
                view.y[slots],
                Query(queries, base.contrast(weights, len(view.classes), label, rival)),
                lambda logits: -base.losses(logits, label).mean(),
                {"label": view.classes[label]},
            )
        ]
