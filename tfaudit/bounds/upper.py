"""Upper bounds on ε, from the privacy-loss-distribution accountant of dp-accounting."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import dp_accounting
from scipy import optimize

from tfaudit.config import NEIGHBOURS, DPConfig
from tfaudit.errors import SettingError, require_choice, require_number

NOISE_RANGE = (0.05, 10_000.0)


class Spend(NamedTuple):
    """A Gaussian mechanism on a Poisson sample of this rate, repeated."""

    rate: float
    noise_multiplier: float
    repeats: int


def spend_of(config: DPConfig, steps: int | None = None) -> Spend:
    """What a run, or its first steps, spend. Shuffling gets no credit for amplification."""
    steps = config.steps if steps is None else steps
    if config.sampling == "shuffle":
        return Spend(1.0, config.noise_multiplier, math.ceil(steps / config.steps_per_epoch))
    return Spend(config.sampling_rate, config.noise_multiplier, steps)


@functools.lru_cache(maxsize=8)
def accountant(spends: tuple[Spend, ...], neighbours: str) -> dp_accounting.pld.PLDAccountant:
    relations = dp_accounting.NeighboringRelation
    relation = relations.ADD_OR_REMOVE_ONE if neighbours == "add" else relations.REPLACE_ONE
    result = dp_accounting.pld.PLDAccountant(relation, max(map(_grid_width, spends)))
    for rate, noise_multiplier, repeats in spends:
        if rate == 1:  # Gaussians compose in closed form.
            result.compose(dp_accounting.GaussianDpEvent(noise_multiplier / math.sqrt(repeats)))
        else:
            gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
            result.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), repeats)
    return result


def _grid_width(spend: Spend) -> float:
    """A fortieth of one step's privacy loss. Any width is pessimistic; this one is also quick."""
    shift = (math.sqrt(spend.repeats) if spend.rate == 1 else 1) / spend.noise_multiplier
    typical = min(spend.rate * math.sqrt(math.expm1(min(shift**2, 50))), shift / 10)
    return max(typical / 40, shift * (10 + shift) / 200_000)


def epsilon_spent(spends: Iterable[Spend], delta: float, neighbours: str = "add") -> float:
    require_number("delta", delta, zero=True, below=1)
    require_choice("neighbours", neighbours, NEIGHBOURS)
    spends = tuple(spend for spend in spends if spend.repeats)
    if not spends:
        return 0.0
    # Below this noise ε is in the thousands, and the accountant's numbers overflow.
    if delta == 0 or any(spend.noise_multiplier < NOISE_RANGE[0] for spend in spends):
        return math.inf
    return float(accountant(spends, neighbours).get_epsilon(delta))


def epsilon_upper_bound(config: DPConfig, delta: float = 1e-5, neighbours: str = "add") -> float:
    """The ε that correct DP-SGD guarantees. `replace` and `flip` get the replace-one ε."""
    return epsilon_spent([spend_of(config)], delta, neighbours)


def calibrate_noise(
    config: DPConfig,
    epsilon: float,
    delta: float = 1e-5,
    neighbours: str = "add",
    spent: Iterable[Spend] = (),
) -> DPConfig:
    """The run with about the least noise whose ε, on top of what is `spent`, is at most this."""
    require_number("epsilon", epsilon)
    require_number("delta", delta, below=1)
    spend, spent = spend_of(config), tuple(spent)

    def excess(noise_multiplier: float) -> float:
        run = spend._replace(noise_multiplier=noise_multiplier)
        return epsilon_spent([*spent, run], delta, neighbours) - epsilon

    noise_multiplier = least_noise(excess)
    if math.isinf(noise_multiplier):
        before = f": {epsilon_spent(spent, delta, neighbours):.3g} is spent already" if spent else ""
        raise SettingError(f"No noise multiplier reaches ε = {epsilon:g}{before}.")
    return dataclasses.replace(config, noise_multiplier=noise_multiplier)


def least_noise(excess: Callable[[float], float]) -> float:
    """About the least noise at which a falling function is at most 0; inf if there is none."""
    excess = functools.cache(excess)
    low = high = 2.0
    while excess(high) > 0:
        if high == NOISE_RANGE[1]:
            return math.inf
        low, high = high, min(high * 3, NOISE_RANGE[1])
    while excess(low) <= 0:
        if low == NOISE_RANGE[0]:
            return low
        low, high = max(low / 1.5, NOISE_RANGE[0]), low
    root = optimize.brentq(lambda noise: min(excess(noise), 1e6), low, high, rtol=2e-4)
    while excess(root) > 0:
        root = min(root * (1 + 2e-4), high)
    return float(root)
