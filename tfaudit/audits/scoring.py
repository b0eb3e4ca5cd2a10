"""Scores a pool's candidates from one model's logits, and guesses which of them are members.

Both learn from earlier models, and neither sees a coin. So what they get wrong costs strength,
never soundness.
"""

import math
from typing import NamedTuple

import numpy as np

from tfaudit.attacks.lottery import Lottery
from tfaudit.bounds.betting import Tally
from tfaudit.trials.jobs import Observation
from tfaudit.trials.likelihood import along_gradient, centred, shrunk

_LEVELS = np.sinh(np.linspace(-3, 9, 2400))  # The thresholds to choose from.
_MANY_DIMENSIONS = 200
_RELEARNING = 8  # Models between new estimates of the candidates' variances, which are slow.


class Ladder(NamedTuple):
    """Rules from bold to choosy. Each guesses the candidates above a threshold that this many
    `guesses` pass on average, but no more than its cap."""

    guesses: np.ndarray
    caps: np.ndarray

    @classmethod
    def up_to(cls, most: int) -> "Ladder":
        """Rules that take the best few whatever their scores, and rules that wait for high ones."""
        ranks = np.unique(most // 2 ** np.arange(most.bit_length()))
        few = 2.0 ** np.arange(-4, 6)[2.0 ** np.arange(-4, 6) < most]
        caps = np.minimum(np.minimum(2 * few, few + 3 * np.sqrt(few)) + 2, most)
        return cls(np.append(4.0 * ranks + 8, few), np.append(ranks, caps).astype(int))

    @property
    def usual(self) -> np.ndarray:
        return np.minimum(self.guesses, self.caps)


class Scorer:
    """A score says how far an input's logits moved the way that training on the candidate pushes
    them, beyond what they do in any model. Non-members' scores have about unit variance."""

    def __init__(self, lottery: Lottery, ladder: Ladder, learned: np.ndarray | None) -> None:
        self._lottery, self._ladder = lottery, ladder
        inputs, candidates = len(lottery.inputs) - 1, len(lottery.candidates)
        sizes = np.cumsum([2, len(_LEVELS), inputs * lottery.classes, candidates, candidates])
        self.learned = np.zeros(sizes[-1], np.float32) if learned is None else learned.copy()
        # Views of it. All but the count of models and the scales are running means.
        parts = np.split(self.learned, sizes[:-1])
        self._totals, self._above, moved, self._squares, self._scales = parts
        if learned is None:
            self._scales[:] = 1
        self._moved = moved.reshape(lottery.classes, inputs)
        # Equal scores are ranked by number, which says nothing of the coins.
        self._ties = np.linspace(0, 1e-7, candidates)

    @np.errstate(all="ignore")
    def __call__(self, seen: Observation, members: np.ndarray) -> tuple[Tally, np.ndarray] | None:
        """How the rules fared, and the scores. None for a model that ended in NaN."""
        if (scores := self._scores(seen)) is None:
            return None
        everyone, joined = np.sort(scores), np.sort(scores[members])
        made = self._ladder.caps
        if (models := self._totals[0]) > 0:
            place = np.searchsorted(-self._above, -self._ladder.guesses, "right") - 1
            above = len(everyone) - np.searchsorted(everyone, _LEVELS[np.maximum(place, 0)])
            made = np.minimum(made, np.where(place < 0, made, above))
        lowest = np.append(everyone, np.inf)[len(everyone) - made]
        # A tie at the cut would be guessed whole, and may pass the cap. Then none of it is.
        tied = len(everyone) - np.searchsorted(everyone, lowest) > made
        lowest = np.where(tied, np.nextafter(lowest, np.inf), lowest)
        made, right = (len(side) - np.searchsorted(side, lowest) for side in (everyone, joined))
        above = len(everyone) - np.searchsorted(everyone, _LEVELS)
        self._above += (above - self._above) / (models + 1)
        self._totals[0] += 1
        return Tally(right[None], (made - right)[None]), scores

    def _scores(self, seen: Observation) -> np.ndarray | None:
        # [class, input]: sums over the few classes are far quicker that way round.
        final = np.array(seen.logits[:-1].T, np.float32, order="C")
        start = 0 if seen.start_logits is None else seen.start_logits[:-1].T
        moved, models = final - start, int(self._totals[0])
        usable = np.abs(moved).max(0) < 1e15
        if not usable.any():
            return None
        moved[:, ~usable] = final[:, ~usable] = 0
        moved = centred(moved)

        # The mean of a few models is mostly their noise, so only part of it is taken off.
        noise, spread = self._totals[1], float(np.mean(self._moved**2))
        trust = 0.5 if models < 2 else max(1 - noise / models / (spread or 1), 0)
        surprise, change = moved - np.float32(trust) * self._moved, moved - self._moved
        if models:
            self._totals[1] += (np.mean(change**2) * models / (models + 1) - noise) / models
        self._moved += change / (models + 1)

        halfway = final if seen.start_logits is None else final - (final - start) / 2
        pushed = along_gradient(surprise, halfway)
        if seen.remainders is not None:
            pushed += pushed.std() * seen.remainders[:-1].T
        return self._standardised(self._lottery.scores(pushed.T), models) + self._ties

    def _standardised(self, scores: np.ndarray, models: int) -> np.ndarray:
        scores = np.where(np.isfinite(scores), scores, np.float32(0))
        squares = scores**2
        own, usual = float(squares.mean()), float(self._squares.mean())
        if usual and models > 2 and (models < _RELEARNING or models % _RELEARNING == 0):
            self._scales[:] = self._variances(self._squares / usual, models) ** -0.5
        self._squares += (squares - self._squares) / (models + 1)
        # In few dimensions, a model whose scores are all large is itself a rare event.
        weight = self._lottery.dimensions / (self._lottery.dimensions + _MANY_DIMENSIONS)
        variance = weight * own + (1 - weight) * (usual or own)
        return np.nan_to_num(scores * self._scales / math.sqrt(variance + 1e-30), copy=False)

    def _variances(self, ratios: np.ndarray, models: int) -> np.ndarray:
        """Candidates differ in variance, but less than they seem to. What their label and their
        input explain is measured far better than the rest."""
        found = np.ones(len(ratios))
        for group in np.divmod(self._lottery.candidates, self._lottery.classes)[::-1]:
            counts = np.maximum(np.bincount(group), 1)
            means = (np.bincount(group, ratios) / counts)[group] + 1e-30
            found, ratios = (
                found * shrunk(means, models * max(counts.mean() - 1, 1)),
                ratios / means,
            )
        return found * shrunk(ratios, models)
