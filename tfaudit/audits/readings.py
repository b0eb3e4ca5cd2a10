"""What a pool audit keeps of each model, and the rates that follow from it."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from tfaudit.attacks.lottery import Draw, Lottery
from tfaudit.audits.power import Signal
from tfaudit.audits.scoring import Ladder, Scorer
from tfaudit.bounds.betting import Tally
from tfaudit.trials.jobs import Observation

_SCORES_KEPT, _MOST_SCORES = 8, 10_000


class Readings(NamedTuple):
    """Each field has a row for each model.

    Attributes:
        members: how many candidates joined it. NaN if it ended in NaN.
        margin: that of the crowd's first label over its second, and `side` is the crowd's coin.
        scores_with: a few members' scores, for a picture, filled up with NaN.
        right: the right guesses of each rule.
    """

    accuracy: np.ndarray
    members: np.ndarray
    margin: np.ndarray
    side: np.ndarray
    scores_with: np.ndarray
    scores_without: np.ndarray
    right: np.ndarray
    wrong: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Readings":
        head, with_, without, guesses = np.split(rows, 4 + _SCORES_KEPT * np.arange(3), axis=1)
        return cls._make((*head.T, with_, without, *np.split(guesses, 2, axis=1)))

    @property
    def tally(self) -> Tally:
        return Tally(self.right, self.wrong)

    @property
    def samples(self) -> list[list[float]]:
        """Of members' scores, and of the others'."""
        sides = self.scores_with, self.scores_without
        return [side[np.isfinite(side)][:_MOST_SCORES].round(3).tolist() for side in sides]

    def totals(self, lottery: Lottery) -> np.ndarray:
        """The candidates that stayed out and those that joined, in all models together."""
        members = np.nan_to_num(self.members, nan=lottery.members).sum()
        return np.maximum([len(lottery.candidates) * len(self.members) - members, members], 1)

    def rates(self, lottery: Lottery) -> np.ndarray:
        """(false alarms, hits) for each rule."""
        return np.stack([self.wrong.sum(0), self.right.sum(0)], 1) / self.totals(lottery)

    def signal(self, lottery: Lottery) -> Signal:
        """From the rule that measures it best. Outliers cannot upset a count."""
        if not self.right.any():
            return Signal(0.0, np.inf)
        totals = self.totals(lottery)
        rates = (self.rates(lottery) * totals + 0.5) / (totals + 1)
        cuts = special.ndtri(rates)
        errors = np.sqrt((rates * (1 - rates) * 2 * np.pi * np.exp(cuts**2) / totals).sum(1))
        best = errors.argmin()
        return Signal(float(np.diff(cuts[best])[0]), float(errors[best]))


def read(
    lottery: Lottery, ladder: Ladder, scorer: Scorer, seen: Observation, draw: Draw
) -> np.ndarray:
    """One model's row of `Readings`."""
    kept, margin = np.full((2, _SCORES_KEPT), np.nan), np.nan
    if not (found := scorer(seen, draw.members)):
        return np.hstack([seen.accuracy, np.nan, margin, draw.side, *kept, *[0 * ladder.caps] * 2])
    if crowd := lottery.crowd:
        start = 0 if seen.start_logits is None else seen.start_logits[-1]
        margin = functools.reduce(np.subtract, (seen.logits[-1] - start)[list(crowd.labels)])
    tally, scores = found
    spread = np.arange(0, len(scores), max(len(scores) // (2 * _SCORES_KEPT), 1))
    for row, side in zip(kept, (draw.members, np.setdiff1d(spread, draw.members)), strict=True):
        row[: len(side)] = scores[side[:_SCORES_KEPT]]
    head = seen.accuracy, len(draw.members), margin, draw.side
    return np.hstack([*head, *kept, tally.right[0], tally.wrong[0]])
