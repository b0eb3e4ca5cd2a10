"""How two neighbouring data sets differ, and so which ε applies."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfaudit.errors import require_choice


@dataclasses.dataclass(frozen=True)
class Change:
    """Records that stand in for a data set's own, at the rows `slots`. Its size stays the same.

    Attributes:
        absent: marks those that are only blanks, and add nothing. By default none is.
    """

    slots: np.ndarray
    x: np.ndarray
    y: np.ndarray
    absent: np.ndarray = dataclasses.field(default_factory=lambda: np.array(False))

    def __post_init__(self) -> None:
        object.__setattr__(self, "absent", np.broadcast_to(self.absent, len(self.slots)).copy())

    @classmethod
    def none(cls, x: np.ndarray) -> Change:
        """No change to records that are shaped like these."""
        return cls(np.zeros(0, int), x[:0], np.zeros(0, int))

    def __getitem__(self, rows: slice | np.ndarray) -> Change:
        return Change(self.slots[rows], self.x[rows], self.y[rows], self.absent[rows])

    def __add__(self, other: Change) -> Change:
        return Change(*map(np.concatenate, zip(vars(self).values(), vars(other).values())))

    def blanked(self) -> Change:
        return Change(self.slots, np.zeros_like(self.x), np.zeros_like(self.y), np.array(True))


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """One adjacency: what the other data set has where the first has a poison.

    Attributes:
        difference: in words, of "the two data sets", with {} for the poison.
        blanks: whether the other has blanks there. Then a record is added, and else replaced.
        flips: whether the other has the same inputs under other labels.
    """

    name: str
    difference: str
    blanks: bool = False
    flips: bool = False

    def other_side(
        self, poison: Change, flipped: np.ndarray, stand_ins: Change | None = None
    ) -> Change:
        """Takes the `flipped` labels; or the clean data, unless there are `stand_ins`."""
        if self.blanks:
            return poison.blanked()
        return dataclasses.replace(poison, y=flipped) if self.flips else stand_ins or poison[:0]

    @property
    def shifts(self) -> list[tuple[int, int]]:
        """The ways in which one record can move the two sides' sums apart, in clip norms."""
        return [(1, 0), (0, 1)] if self.blanks else [(1, 1)]

    @property
    def relation(self) -> str:
        """As dp-accounting names it."""
        return "ADD_OR_REMOVE_ONE" if self.blanks else "REPLACE_ONE"

    @property
    def record(self) -> str:
        return "an added record" if self.blanks else "a replaced record"


ADD = Neighbours("add", "one has {} that the other lacks", blanks=True)
REPLACE = Neighbours("replace", "one has {} in place of clean data")
FLIP = Neighbours("flip", "both hold {}, under different labels", flips=True)
NEIGHBOURS = {neighbours.name: neighbours for neighbours in (ADD, REPLACE, FLIP)}


def neighbours_named(name: str | Neighbours) -> Neighbours:
    if isinstance(name, Neighbours):
        return name
    require_choice("neighbours", name, NEIGHBOURS)
    return NEIGHBOURS[name]
