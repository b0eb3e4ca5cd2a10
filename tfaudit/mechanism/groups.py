"""What Poisson-sampled DP-SGD promises for several records at once.

A step adds a binomial number of their clipped gradients. Whatever those are, the step is a
post-processing of that number plus the noise (Ganesh 2024, arXiv 2401.10294).
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import special, stats

from tfaudit.mechanism.samplers.base import Spend

if TYPE_CHECKING:
    from dp_accounting.pld.pld_pmf import PLDPmf

_REACH = 9.0  # Deviations.
_OUTPUTS = 4000
_MOST_POINTS = 4000


def group_deltas(spend: Spend, size: int, epsilons: np.ndarray) -> np.ndarray:
    """The δ at each ε, for `size` records that are added or removed."""
    ways = _losses(spend, size, crowd=0)
    return np.max([way.get_delta_for_epsilon(epsilons) for way in ways], axis=0)


def crowd_advantage(spend: Spend, size: int, crowd: int) -> float:
    """How much likelier a right guess can be than a wrong one, on which of two crowds of equal
    records `size` more have joined.

    Half the noise's variance can go with each crowd. The crowds' own sampling adds to it, and that
    is what shuffled or fixed batches lack.
    """
    half = spend._replace(noise_multiplier=spend.noise_multiplier / math.sqrt(2))
    joined, left = _losses(half, size, crowd)
    return float(joined.compose(left).get_delta_for_epsilon(0.0))


def _losses(spend: Spend, size: int, crowd: int) -> list["PLDPmf"]:
    """The privacy loss of a whole run with and without `size` records, either way round. A
    `crowd` of their equals is there anyway."""
    from dp_accounting.pld import pld_pmf

    noise, (more, fewer) = spend.noise_multiplier, _counts(spend.rate, crowd + size, crowd)
    outputs = np.linspace(-_REACH * noise, len(more) + _REACH * noise, _OUTPUTS)
    gaps = (outputs[:, None] - np.arange(len(more))) / noise
    densities = [special.logsumexp(-(gaps**2) / 2, axis=1, b=side) for side in (more, fewer)]
    losses = densities[0] - densities[1]  # They rise with the output.
    typical = size * spend.rate / math.sqrt(noise**2 + crowd * spend.rate)
    width = max(typical / 20, np.ptp(losses) / _MOST_POINTS)

    def one_way(sign: int, upper: np.ndarray, lower: np.ndarray) -> "PLDPmf":
        ends = np.sort(sign * losses[[0, -1]]) / width
        first, last = math.floor(ends[0]), math.ceil(ends[1])
        epsilons = np.arange(first, last + 1) * width
        cuts = np.interp(sign * epsilons, losses, outputs)
        tails = special.log_ndtr(sign * (np.arange(len(more)) - cuts[:, None]) / noise)
        high, low = (special.logsumexp(tails, axis=1, b=side) for side in (upper, lower))
        deltas = np.maximum(np.exp(high) - np.exp(np.minimum(epsilons + low, 0)), 0)
        deltas = np.maximum(deltas, -np.expm1(np.minimum(epsilons, 0)))
        deltas = np.maximum.accumulate(deltas.clip(max=1)[::-1])[::-1]
        return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(width, first, last, deltas)

    return [
        way.self_compose(spend.repeats)
        for way in (one_way(1, more, fewer), one_way(-1, fewer, more))
    ]


def _counts(rate: float, more: int, fewer: int) -> list[np.ndarray]:
    """The chances of each number in a batch, for both sizes, as far as they matter."""
    numbers = np.arange(min(more, more * rate + _REACH * math.sqrt(more * rate) + 25) + 1)
    return [stats.binom.pmf(numbers, size, rate) for size in (more, fewer)]
