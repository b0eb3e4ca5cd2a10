"""Bounds from one training run, in which each canary was included by a fair coin."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from tfaudit.bounds.curves import gaussian_epsilon
from tfaudit.bounds.lower import as_scores
from tfaudit.errors import SettingError, require_number

_NORMAL = statistics.NormalDist()
_MOST_RECURSION_GUESSES = 20_000
_LEAST_RANKED_CANARIES = 100
_UNFAIR = 1e-6


class Guesses(NamedTuple):
    """How many canaries there were, on how many the test guessed, and how often it was right."""

    canaries: int
    made: int
    correct: int


def one_run_bounds(
    scores: ArrayLike,
    included: ArrayLike,
    alpha: float = 0.05,
    delta: float = 1e-5,
    independent_noise: bool = False,
) -> dict[str, float]:
    """Lower bounds on ε from one run's canary scores. Each is wrong with probability at most α.

    `epsilon_lower` assumes nothing, and `epsilon_gaussian_curve` a Gaussian trade-off curve.

    Args:
        scores: one for each canary, computed without the coins. Higher means "included".
        included: the fair coins that decided which canaries were trained on.
        independent_noise: whether each canary has Gaussian noise of its own, as gradient
            canaries do. That assumption gives the far higher `epsilon_independent_noise`.
    """
    require_number("alpha", alpha, below=1)
    require_number("delta", delta, zero=True, below=1)
    values, coins = as_scores("scores", scores), as_scores("included", included)
    if len(values) != len(coins) or not np.isin(coins, (0, 1)).all():
        raise SettingError("included must hold True or False for each score.")
    correct = correct_by_confidence(values, coins == 1)
    lower = best_steinke_epsilon(correct, alpha, delta)[0]
    bounds = {"epsilon_lower": lower, **curve_based(correct, alpha, delta, independent_noise)}
    # Guessing the more common side of an unfair coin would pass for a leak.
    heads = int(coins.sum())
    if any(bounds.values()) and stats.binomtest(heads, len(coins)).pvalue < _UNFAIR:
        raise SettingError(
            f"{heads:,} of {len(coins):,} canaries are included, which fair coins do not give. "
            "The bounds hold only if each was included with probability 1/2."
        )
    return bounds


def curve_based(
    correct: np.ndarray, alpha: float, delta: float, independent_noise: bool
) -> dict[str, float]:
    shifts = {"epsilon_gaussian_curve": best_mahloujifar_shift(correct, alpha)}
    if independent_noise:
        shifts["epsilon_independent_noise"] = independent_noise_shift(correct, alpha)
    return {name: gaussian_epsilon(shift, delta) for name, shift in shifts.items()}


def _largest_rejected(rejects: Callable[[float], bool], most: float) -> float:
    low, high = 0.0, most
    if not rejects(low):
        return low
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if rejects(middle) else (low, middle)
    return low


def steinke_epsilon(guesses: Guesses, alpha: float, delta: float) -> float:
    """The assumption-free bound of Steinke, Nasr and Jagielski (2023)."""
    canaries, made, correct = guesses
    # The δ term is a largest mean of binomial terms, reached within a few deviations of the mode.
    reach = 6 * math.isqrt(made) + 6

    def rejects(epsilon: float) -> bool:
        chance = special.expit(epsilon)
        tail = special.bdtrc(correct - 1, made, chance)
        if tail > alpha:
            return False
        mode = min(int(made * chance), correct - 1)
        counts = np.arange(min(mode + reach, correct - 1), max(mode - reach, 0) - 1, -1)
        between = special.bdtrc(counts[0], made, chance) - tail
        sums = between + np.cumsum(stats.binom.pmf(counts, made, chance))
        return bool(tail + 2 * canaries * delta * np.max(sums / (correct - counts)) <= alpha)

    return _largest_rejected(rejects, 32) if correct else 0.0


def mahloujifar_shift(guesses: Guesses, alpha: float) -> float:
    """A lower bound on μ if the trainer is μ-Gaussian DP (Mahloujifar, Melis, Chaudhuri 2024)."""
    canaries, made, correct = guesses

    def rejects(shift: float) -> bool:
        right, wrong = alpha * correct / canaries, alpha * (made - correct) / canaries
        for count in range(correct - 1, -1, -1):
            if right + wrong > made / canaries:
                break
            gain = _NORMAL.cdf(_NORMAL.inv_cdf(right) - shift) - wrong
            if gain <= 0:
                break
            right, wrong = right + gain * count / (made - count), wrong + gain
        return right + wrong > made / canaries

    return _largest_rejected(rejects, 16)


def _centred(scores: np.ndarray) -> np.ndarray:
    """How far each score lies above the median. NaN lies on it."""
    with np.errstate(invalid="ignore", over="ignore"):
        finite = np.isfinite(scores)
        centre = np.median(scores[finite]) if finite.any() else 0.0
        return np.nan_to_num(scores - centre, nan=0.0)


def correct_by_confidence(scores: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Whether each guess is right, the most confident first. A high score guesses "included".

    The order of the canaries plays no part, since it may tell the coins.
    """
    values = _centred(scores)
    if not values.any():
        return np.zeros(len(values), bool)
    # Scores on the median side with the rarer guess: of two values, it may be either.
    guesses = values >= 0 if np.sum(values > 0) < np.sum(values < 0) else values > 0
    right, doubt = guesses == included, -np.abs(values)
    order = np.lexsort((right, doubt))
    right, doubt = right[order], doubt[order]
    # Ties are broken at random, which is sound. Luck may not beat an even spread within a tie.
    drawn = np.cumsum(right[np.lexsort((np.random.default_rng(0).random(len(right)), doubt))])
    ends = np.flatnonzero(np.append(doubt[1:] != doubt[:-1], True))
    even = np.interp(np.arange(len(right)), np.append(-1, ends), np.append(0, drawn[ends]))
    return np.diff(np.minimum(drawn, even.astype(int)), prepend=0) > 0


def guess_grid(correct: np.ndarray, most: float = math.inf) -> list[Guesses]:
    """The numbers of guesses that are tried. Each is paid for out of α."""
    total = len(correct)
    top = int(min(total, most))
    sizes = [top >> halvings for halvings in range(top.bit_length()) if top >> halvings >= 16]
    running = np.cumsum(correct)
    return [Guesses(total, size, int(running[size - 1])) for size in sizes or [top]]


def best_steinke_epsilon(correct: np.ndarray, alpha: float, delta: float) -> tuple[float, Guesses]:
    grid = guess_grid(correct)
    return max((steinke_epsilon(guesses, alpha / len(grid), delta), guesses) for guesses in grid)


def best_mahloujifar_shift(correct: np.ndarray, alpha: float) -> float:
    grid = guess_grid(correct, _MOST_RECURSION_GUESSES)
    return max(mahloujifar_shift(guesses, alpha / len(grid)) for guesses in grid)


def independent_noise_shift(correct: np.ndarray, alpha: float) -> float:
    """A lower bound on μ if each coin reaches the model through Gaussian noise of its own.

    Then no way of guessing and ranking beats the likelihood ratio, whose signed-rank statistic
    is that of a sample from N(μ/2, 1). The test takes its normal limit, and gives up one guess of
    the highest weight to cover finite samples. docs/statistics.md has the argument.
    """
    total = len(correct)
    if total < _LEAST_RANKED_CANARIES:
        return 0.0
    weights = _rank_weight((np.arange(total, 0, -1) - 0.5) / total)
    observed = (weights @ correct - weights[0]) / total
    edges = np.linspace(0, 16, 8001)

    def rejects(shift: float) -> bool:
        right, wrong = (np.diff(special.ndtr(edges - mean)) for mean in (shift / 2, -shift / 2))
        ranks = np.concatenate([[0], np.cumsum(right + wrong)])
        weight = _rank_weight((ranks[1:] + ranks[:-1]) / 2)
        # A sample counts by its own weight, and by lifting the rank of every larger one.
        lifts = np.diff(_rank_weight(ranks)) * right / np.maximum(right + wrong, 1e-300)
        lift = np.cumsum(lifts[::-1])[::-1] - lifts / 2
        mean = right @ weight
        variance = (
            right @ (weight + lift) ** 2 + wrong @ lift**2 - (mean + (right + wrong) @ lift) ** 2
        )
        # The normal limit needs wrong guesses to be common.
        return total * wrong.sum() >= 20 and bool(
            observed > mean - special.ndtri(alpha) * math.sqrt(max(variance, 0) / total)
        )

    return _largest_rejected(rejects, 12)


def _rank_weight(rank: np.ndarray) -> np.ndarray:
    """Half-normal quantiles, kept finite: near the log-odds of a guess at this rank."""
    return special.ndtri((1 + 0.999 * rank) / 2)
