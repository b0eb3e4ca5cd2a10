"""Trade-off curves: the highest hit rate that a claim allows at each rate of false alarms.

To refute a curve assumes nothing. To turn one into an ε assumes its shape, and no such figure may
stand in `epsilon_lower`.
"""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from tfaudit.bounds.lower import Rates
from tfaudit.mechanism import accounting, groups
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Neighbours

_EPSILONS = np.concatenate([np.linspace(0, 4, 161), np.linspace(4.1, 16, 80)])
_LARGEST_EXACT_GROUP = 32


def gaussian_shift(rates: Rates) -> np.ndarray:
    """The least μ for which μ-Gaussian DP allows these rates."""
    high, low = (special.ndtri(np.clip(rate, 1e-300, 1 - 1e-16)) for rate in rates)
    return np.maximum(high - low, 0)


def gaussian_epsilon(shift: float, delta: float) -> float:
    """The exact ε of a Gaussian mechanism whose sensitivity is `shift` deviations."""

    def excess(epsilon: float) -> float:
        tails = special.log_ndtr(-epsilon / shift + np.array([shift, -shift]) / 2)
        return math.exp(tails[0]) - math.exp(epsilon + tails[1]) - delta

    if shift <= 0 or excess(0) <= 0:
        return 0.0
    return optimize.brentq(excess, 0, shift * (shift + 40)) if delta else math.inf


def allowed_hit_rate(
    config: DPConfig, neighbours: Neighbours, group_size: int, rate_without: ArrayLike
) -> np.ndarray:
    """The highest hit rate with the poison that correct DP-SGD allows any test."""
    rate = np.asarray(rate_without, float)
    if config.noise_multiplier < accounting.NOISE_RANGE[0]:
        return np.ones_like(rate)
    deltas, repeats = _deltas(config, neighbours, group_size)
    return hit_rate_under(_EPSILONS, deltas, repeats, rate)


@functools.lru_cache(maxsize=8)
def _deltas(config: DPConfig, neighbours: Neighbours, group_size: int) -> tuple[np.ndarray, int]:
    """The δ at each ε of one change to the data, and how many such changes make the group."""
    spend = accounting.spend_of(config)
    if 1 < group_size <= _LARGEST_EXACT_GROUP and config.sampler.independent and spend.rate < 1:
        # To replace a group is to remove one, and to add another.
        return groups.group_deltas(spend, group_size, _EPSILONS), 1 if neighbours.blanks else 2
    losses = accounting.loss_distribution((spend,), neighbours)
    return np.asarray(losses.get_delta_for_epsilon(_EPSILONS)), group_size


def hit_rate_under(
    epsilons: np.ndarray, deltas: np.ndarray, group_size: int, rate: np.ndarray
) -> np.ndarray:
    """The highest hit rate with the poison that all these (ε, δ) allow, at each rate without it."""
    growth = np.exp(epsilons)
    for _ in range(group_size):  # Each (ε, δ) gives two lines above the curve.
        lines = growth * rate[..., None] + deltas, 1 - (1 - deltas - rate[..., None]) / growth
        rate = np.minimum(np.minimum(*lines).min(-1), 1)
    return rate


def noise_at_most(config: DPConfig, neighbours: Neighbours, group_size: int, rates: Rates) -> float:
    """The most noise with which correct DP-SGD could have given these rates; inf if any."""
    if np.all(rates.at_least_with <= rates.at_most_without):
        return math.inf

    def slack(noise_multiplier: float) -> float:
        run = dataclasses.replace(config, noise_multiplier=noise_multiplier)
        allowed = allowed_hit_rate(run, neighbours, group_size, rates.at_most_without)
        return float(np.min(allowed - rates.at_least_with))

    return accounting.least_noise(slack)
