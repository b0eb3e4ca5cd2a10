"""The trade-off that an attack achieved. It is an estimate, and proves nothing."""

from typing import NamedTuple, Self

import numpy as np

_FEWEST_ALARMS, _FEWEST_MEMBERS = 5, 20  # With fewer, a hit rate is mostly chance.


class TradeOff(NamedTuple):
    """Rates of false alarms and of hits, from so many tests of `members` and of `others`."""

    alarms: np.ndarray
    hits: np.ndarray
    members: float
    others: float

    @classmethod
    def through(cls, points: np.ndarray, members: float, others: float) -> Self:
        """From rows of (false alarm rate, hit rate). To flag nobody, or all, is always possible."""
        alarms, hits = np.unique(np.vstack([points, [0, 0], [1, 1]]), axis=0).T
        return cls(alarms, hits, members, others)

    @classmethod
    def of_scores(cls, scores_with: np.ndarray, scores_without: np.ndarray) -> Self:
        """At every threshold. NaN ranks above every number."""
        sides = [np.sort(np.where(np.isnan(s), np.inf, s)) for s in (scores_without, scores_with)]
        cuts = np.unique(np.concatenate(sides))
        rates = [1 - np.searchsorted(side, cuts) / max(len(side), 1) for side in sides]
        return cls.through(np.transpose(rates), len(scores_with), len(scores_without))

    def hit_rate(self, alarms: float) -> float | None:
        """Between two points, a coin chooses one of their tests. None if tests were too few."""
        if self.others * alarms < _FEWEST_ALARMS or self.members < _FEWEST_MEMBERS:
            return None
        return float(np.interp(alarms, self.alarms, self.hits))
