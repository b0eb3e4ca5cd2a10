"""Assumption-free lower bounds on ε from a test's hits with and without the poison."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from tfaudit.errors import SettingError, require_count, require_number
from tfaudit.mechanism.config import MAX_GROUP_SIZE

_GRID_RATIO = 1.5


class Rates(NamedTuple):
    """Confidence limits on the hit rate: from below with the poison, from above without it."""

    at_least_with: np.ndarray
    at_most_without: np.ndarray


class Counts(NamedTuple):
    """What one test found, and the share of α that it may spend."""

    hits_with: int
    trials_with: int
    hits_without: int
    trials_without: int
    alpha: float

    def rates(self) -> Rates:
        misses = self.trials_with - self.hits_with
        return Rates(
            1 - rate_upper_limit(misses, self.trials_with, self.alpha / 2),
            rate_upper_limit(self.hits_without, self.trials_without, self.alpha / 2),
        )

    def epsilon(self, delta: float, group_size: int) -> float:
        return float(epsilon_from_rates(self.rates(), delta, group_size))

    def perfect(self) -> "Counts":
        """The counts of a test that never errs."""
        return self._replace(hits_with=self.trials_with, hits_without=0)


def rate_upper_limit(count: ArrayLike, trials: int, alpha: ArrayLike) -> np.ndarray:
    """The one-sided Clopper-Pearson limit: the true rate is above it with probability ≤ α."""
    count = np.asarray(count, float)
    limit = special.betainccinv(count + 1, np.maximum(trials - count, 1e-9), alpha)
    return np.where(count < trials, limit, 1.0)


def epsilon_from_rates(rates: Rates, delta: float, group_size: int) -> np.ndarray:
    """The least ε that allows these rates, for the hits and for their complement."""
    high, low = rates
    return np.maximum(
        _solve(high, low, delta, group_size), _solve(1 - low, 1 - high, delta, group_size)
    )


def _solve(high: np.ndarray, low: np.ndarray, delta: float, size: int) -> np.ndarray:
    """Solves high = e^(kε)·low + δ·(1 + e^ε + … + e^((k-1)ε)) from below."""
    below = np.zeros(np.broadcast(high, low).shape)
    above = np.log(np.maximum(high / np.maximum(low, 1e-300), 1)) / size + 1e-12
    for _ in range(48):
        middle = (below + above) / 2
        allowed = np.exp(size * middle) * low + delta * np.expm1(size * middle) / np.expm1(middle)
        below, above = np.where(allowed < high, (middle, above), (below, middle))
    return below


def count_hits(
    scores_with: np.ndarray, scores_without: np.ndarray, threshold: float, alpha: float
) -> Counts:
    """A hit is a score above the threshold, or NaN."""
    hits = [int(np.sum(~(scores <= threshold))) for scores in (scores_with, scores_without)]
    return Counts(hits[0], len(scores_with), hits[1], len(scores_without), alpha)


def confidence_band(
    scores_with: np.ndarray, scores_without: np.ndarray, alpha: float
) -> tuple[np.ndarray, Rates]:
    """Thresholds, and limits on their rates that all hold at once with probability 1 - α.

    Each side pays for the limits of a fixed grid of error counts, and a count in between is
    rounded up. That is a bound on order statistics, so it holds for every threshold.
    """
    with_, without = (
        np.sort(np.where(np.isnan(scores), np.inf, scores))
        for scores in (scores_with, scores_without)
    )
    grid_with, grid_without = _error_grid(len(with_)), _error_grid(len(without))
    thresholds = np.unique(without[::-1][grid_without[:-1]])
    misses = np.searchsorted(with_, thresholds, side="right")
    false_hits = len(without) - np.searchsorted(without, thresholds, side="right")

    def limit(errors: np.ndarray, grid: np.ndarray) -> np.ndarray:
        # A third goes to "no error at all", which decides how high a clean separation reads.
        shares = np.where(grid == 0, 1 / 3, 2 / 3 / max(len(grid) - 2, 1))
        return rate_upper_limit(grid, grid[-1], shares * alpha / 2)[np.searchsorted(grid, errors)]

    return thresholds, Rates(1 - limit(misses, grid_with), limit(false_hits, grid_without))


def _error_grid(trials: int) -> np.ndarray:
    """Counts from 0 to `trials`: about a standard error apart, but at most 200 of them."""
    steps = int(np.clip(np.sqrt(trials) * _GRID_RATIO, 4, 100))
    even = trials * np.sin(np.linspace(0, np.pi / 2, steps)) ** 2
    rare = np.geomspace(1, max(even[min(3, steps - 1)], 1), steps // 4)
    return np.unique(np.rint(np.concatenate([even, rare, trials - rare]))).astype(int)


def as_scores(name: str, values: ArrayLike) -> np.ndarray:
    try:
        scores = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must hold numbers: {error}") from None
    if scores.ndim != 1 or not scores.size:
        raise SettingError(f"{name} must hold one number for each trial, not shape {scores.shape}.")
    # A gap is no model that ended in NaN, and would count as a hit.
    given = np.asarray(values)
    if np.ma.is_masked(values) or (given.dtype == object and any(v is None for v in given)):
        raise SettingError(f"{name} has missing values. Every trial needs its number.")
    return scores


def epsilon_lower_bound(
    scores_with: ArrayLike,
    scores_without: ArrayLike,
    alpha: float = 0.05,
    delta: float = 1e-5,
    group_size: int = 1,
    threshold: float | None = None,
) -> float:
    """A lower bound on ε that is wrong with probability at most `alpha`.

    Args:
        scores_with: one score for each independent model trained with the poison. Higher means
            "poison present". NaN ranks above every number.
        scores_without: the same for models trained without it.
        alpha: the chance that the bound exceeds the true ε.
        delta: the δ of the claim.
        group_size: in how many records the two data sets differ.
        threshold: a score above it is a hit. It must have been chosen without these scores.
            With None the best one is searched for, and the search is paid for out of `alpha`.
    """
    with_ = as_scores("scores_with", scores_with)
    without = as_scores("scores_without", scores_without)
    require_number("alpha", alpha, below=1)
    require_number("delta", delta, zero=True, below=1)
    require_count("group_size", group_size, most=MAX_GROUP_SIZE)
    if threshold is None:
        _, rates = confidence_band(with_, without, alpha)
        return float(epsilon_from_rates(rates, delta, group_size).max())
    if np.ndim(threshold) or np.asarray(threshold).dtype.kind not in "biuf" or np.isnan(threshold):
        raise SettingError(f"threshold must be a number or None, not {threshold!r}.")
    return count_hits(with_, without, threshold, alpha).epsilon(delta, group_size)
