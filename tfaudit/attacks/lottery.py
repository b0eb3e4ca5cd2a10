"""What an attack plans for a pool audit: candidates, and the coins that decide which join a model.

A candidate is one of the inputs under one label, and is numbered `input * classes + label`.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import special

from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Deal

_EASY = 0.75


class Crowd(NamedTuple):
    """Tests the sampler. One input stands `size` times under each of two labels, and a fair coin
    gives the remaining slots to one of them. Poisson sampling of the crowd hides that coin."""

    slots: np.ndarray
    size: int
    labels: tuple[int, ...]

    @property
    def joining(self) -> int:
        return len(self.slots) - 2 * self.size


class Draw(NamedTuple):
    """One model's coins: which of a lottery's candidates joined, and the side of the crowd's."""

    members: np.ndarray
    side: int
    deal: Deal


@dataclasses.dataclass(frozen=True)
class Lottery:
    """Each candidate joins by a coin of its own, in place of a blank.

    Attributes:
        inputs: the crowd's comes last, and is no candidate's, whether or not there is a crowd.
        slots: a row for each member that has room, with a column for each of its copies.
        members: how many join on average.
        dimensions: about how many independent directions the candidates span.
        gain: a member's signal at best, as a multiple of one added record's.
        gradient_norm: that of a typical candidate before clipping. 0 if it is not known.
        blur: how much the other members and the batches hide a member, as a share of the noise.
    """

    inputs: np.ndarray
    classes: int
    candidates: np.ndarray
    slots: np.ndarray
    members: int
    dimensions: float
    gain: float
    crowd: Crowd | None
    gradient_norm: float = 0.0
    blur: float = 0.0

    @property
    def rivals(self) -> np.ndarray:
        """Rows of the candidates that `scores` compares."""
        return self.candidates[:, None]

    @property
    def copies(self) -> int:
        return self.slots.shape[1]

    @property
    def records(self) -> int:
        """How many of the data's own it displaces."""
        return self.slots.size + (len(self.crowd.slots) if self.crowd else 0)

    def background(self) -> Change:
        """What the slots hold unless a member takes them."""
        zeros = np.zeros((self.slots.size, *self.inputs.shape[1:]), np.float32)
        return Change(self.slots.ravel(), zeros, np.zeros(len(zeros), int)).blanked()

    def scores(self, by_label: np.ndarray) -> np.ndarray:
        """One for each candidate, from one for each input and label."""
        return by_label.ravel()[self.candidates]

    def without_easy(self, clean_logits: np.ndarray) -> "Lottery":
        """A model learns little from a candidate that it gets right anyway."""
        chances = special.softmax(np.nan_to_num(clean_logits), axis=1).ravel()[self.candidates]
        hard = self.candidates[chances <= _EASY]
        return dataclasses.replace(self, candidates=hard) if len(hard) > 2 * self.members else self

    def _throw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The members, and their slots."""
        count, room = len(self.candidates), len(self.slots)
        # Throwing again costs no δ: a throw that fits also fits with any one member left out.
        while (joining := rng.binomial(count, self.members / count)) > room:
            pass
        return rng.choice(count, joining, replace=False), rng.permutation(self.slots)[:joining]

    def draw(self, rng: np.random.Generator) -> Draw:
        (members, slots), side = self._throw(rng), int(rng.integers(2))
        rows, y = np.divmod(np.repeat(self.candidates[members], self.copies), self.classes)
        parts = [(slots.ravel(), rows, y)]
        if crowd := self.crowd:
            labels = np.repeat(
                [*crowd.labels, crowd.labels[side]], [*[crowd.size] * 2, crowd.joining]
            )
            parts.append((crowd.slots, np.full(len(labels), len(self.inputs) - 1), labels))
        return Draw(members, side, Deal(*map(np.concatenate, zip(*parts, strict=True))))


@dataclasses.dataclass(frozen=True)
class TwinLottery(Lottery):
    """Each slot holds one of two candidates that pull opposite ways, by a fair coin. That is the
    most that replacing a record can do. Twins stand next to each other among the candidates."""

    def without_easy(self, clean_logits: np.ndarray) -> Lottery:
        return self

    @property
    def rivals(self) -> np.ndarray:
        return self.candidates.reshape(-1, 2)

    def background(self) -> Change:
        return Change.none(self.inputs)

    def scores(self, by_label: np.ndarray) -> np.ndarray:
        both = super().scores(by_label).reshape(-1, 2)
        return (both - both[:, ::-1]).ravel()

    def _throw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return 2 * np.arange(len(self.slots)) + rng.integers(2, size=len(self.slots)), self.slots
