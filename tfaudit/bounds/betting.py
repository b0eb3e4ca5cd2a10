"""Bets against a privacy claim. Their evidence is valid at every moment.

Each round, a *rule* makes at most `cap` guesses, of which R are right and W wrong. A claim implies
E[R] ≤ price·E[W] + slack, so for a stake λ below 1 the factor

    1 + λ·(R − price·W − slack) / (price·cap + slack)

is positive with mean at most 1. By Ville's inequality the product of these factors, and any fixed
average of such products, ever reaches 1/α with probability at most α.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

_STEP = 0.005
_EPSILONS = np.concatenate([np.arange(0, 5, _STEP), np.geomspace(5, 30, 360)]).round(3)


class Tally(NamedTuple):
    """Right and wrong guesses: a row for each round, and a column for each rule.

    A round that may have `repeated` the randomness of an earlier one can lose, but not win. That
    is safe whether or not it did.
    """

    right: np.ndarray
    wrong: np.ndarray
    repeated: np.ndarray | bool = False


class Terms(NamedTuple):
    """What a claim implies for each rule: E[right] ≤ price·E[wrong] + slack."""

    price: np.ndarray
    slack: np.ndarray


@dataclasses.dataclass(frozen=True)
class Game:
    """How candidates join a round, and how they are guessed.

    Attributes:
        odds: those that a candidate joins.
        members: at least the mean number that join.
        size: how many records one candidate is.
        caps: the most wrong guesses that each rule can make in a round.
        stakes: each rule is played at all of them.
    """

    odds: float
    members: float
    size: int
    caps: np.ndarray
    stakes: np.ndarray

    def under_line(self, slope: np.ndarray | float, offset: np.ndarray | float) -> Terms:
        """If joining raises the chance of any event from p to at most slope·p + offset."""
        ones = np.ones(len(self.caps))
        return Terms(self.odds * slope * ones, self.members * offset * ones)

    def under(self, epsilon: float, delta: float) -> Terms:
        """If training is (ε, δ)-DP."""
        growth = np.exp(np.minimum(epsilon * np.arange(self.size + 1), 600))
        return self.under_line(growth[-1], delta * growth[:-1].sum())

    def log_factors(self, tally: Tally, terms: Terms) -> np.ndarray:
        """[round, rule, stake]."""
        excess = tally.right - terms.price * tally.wrong - terms.slack
        excess = np.where(tally.repeated, np.minimum(excess, 0), excess)
        return np.log1p((excess / (terms.price * self.caps + terms.slack))[..., None] * self.stakes)

    def forfeit(self) -> Tally:
        """The worst that a round can go."""
        return Tally(np.zeros_like(self.caps)[None], self.caps[None])


@np.errstate(divide="ignore")
def _log_shares(shares: np.ndarray) -> np.ndarray:
    return np.log(shares / shares.sum())


class Bet:
    """Against one claim. `shares` split the first capital among the rules and stakes."""

    def __init__(self, game: Game, terms: Terms, shares: np.ndarray) -> None:
        self.game, self.terms = game, terms
        self.log_shares = self.log_capitals = _log_shares(shares)
        self.peak = 0.0

    def add(self, tally: Tally) -> np.ndarray:
        """Returns the logarithm of the capital after each of these rounds."""
        paths = self.log_capitals + np.cumsum(self.game.log_factors(tally, self.terms), axis=0)
        self.log_capitals, flat = paths[-1], paths.reshape(len(paths), -1)
        top = flat.max(1)
        totals = top + np.log(np.exp(flat - top[:, None]).sum(1))
        self.peak = max(self.peak, float(totals.max()))
        return totals

    @property
    def p_value(self) -> float:
        """The least α at which the claim is refuted."""
        return math.exp(-self.peak)


class RisingBound:
    """The highest ε of a fine grid that has been refuted, along with all below it.

    A factor is not monotone in ε, so no point is skipped. To exceed the true ε, the bound must
    then refute the first point at or above it, and that has a chance of at most α.

    Attributes:
        growth: (rounds, ε) for each rise.
    """

    def __init__(self, game: Game, shares: np.ndarray, alpha: float, delta: float) -> None:
        self._game, self._shares, self._goal, self._delta = game, shares, -math.log(alpha), delta
        self._rounds = np.zeros((len(Tally._fields), 16, len(game.caps)), np.float32)
        self._count = self._refuted = 0
        self._bet = self._next_bet()
        self.growth: list[list[float]] = []

    @property
    def epsilon(self) -> float:
        return float(_EPSILONS[max(self._refuted - 1, 0)])

    @property
    def rounds(self) -> Tally:
        return Tally(*self._rounds[:, : self._count])

    @property
    def best_rule(self) -> int:
        """The one that holds most of the capital against the next ε."""
        return int(self._bet.log_capitals.max(1).argmax())

    def _next_bet(self) -> Bet:
        return Bet(
            self._game, self._game.under(_EPSILONS[self._refuted], self._delta), self._shares
        )

    def add(self, tally: Tally) -> None:
        count, before = self._count + len(tally.right), self.epsilon
        if count > self._rounds.shape[1]:
            self._rounds = np.pad(self._rounds, ((0, 0), (0, count), (0, 0)))
        self._rounds[:, self._count : count], self._count = np.broadcast_arrays(*tally), count
        self._bet.add(tally)
        while self._bet.peak >= self._goal and self._refuted < len(_EPSILONS) - 1:
            self._refuted += 1
            self._bet = self._next_bet()
            self._bet.add(self.rounds)
        if self.epsilon > before:
            self.growth.append([count, self.epsilon])


def ceiling(
    game: Game, shares: np.ndarray, best: Tally, rounds: int, alpha: float, delta: float
) -> float:
    """The bound if every round had gone as `best`."""
    low, high = 0, len(_EPSILONS) - 1
    while low < high:
        middle = (low + high + 1) // 2
        gains = rounds * game.log_factors(best, game.under(_EPSILONS[middle], delta))[0]
        capital = np.logaddexp.reduce((gains + _log_shares(shares)).ravel())
        low, high = (middle, high) if capital >= -math.log(alpha) else (low, middle - 1)
    return float(_EPSILONS[low])
