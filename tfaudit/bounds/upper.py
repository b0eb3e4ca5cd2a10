"""Upper bounds on ε, from the privacy-loss-distribution accountant of dp-accounting."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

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


def loss_distribution(spends: tuple[Spend, ...], neighbours: str) -> Any:
    """The privacy loss distribution of all the spends together."""
    width, parts = max(map(_grid_width, spends)), []
    for rate, noise_multiplier, repeats in spends:
        if rate == 1:  # Gaussians compose in closed form.
            parts.append(_one_step(rate, noise_multiplier / math.sqrt(repeats), neighbours, width))
        else:
            parts.append(_one_step(rate, noise_multiplier, neighbours, width).self_compose(repeats))
    return functools.reduce(lambda first, second: first.compose(second), parts)


@functools.lru_cache(maxsize=8)  # `fit` asks after every epoch.
def _one_step(rate: float, noise_multiplier: float, neighbours: str, width: float) -> Any:
    import dp_accounting

    relations = dp_accounting.NeighboringRelation
    return dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier,
        value_discretization_interval=width,
        sampling_prob=rate,
        neighboring_relation=relations.ADD_OR_REMOVE_ONE
        if neighbours == "add"
        else relations.REPLACE_ONE,
    )


def _grid_width(spend: Spend) -> float:
    """A fortieth of one step's privacy loss. Any width is pessimistic; this one is also quick."""
    shift = (math.sqrt(spend.repeats) if spend.rate == 1 else 1) / spend.noise_multiplier
    typical = min(spend.rate * math.sqrt(math.expm1(min(shift**2, 50))), shift / 10)
    return max(typical / 40, shift * (10 + shift) / 200_000)


def epsilon_spent(spends: Iterable[Spend], delta: float, neighbours: str = "add") -> float:
    require_number("delta", delta, zero=True, below=1)
    require_choice("neighbours", neighbours, NEIGHBOURS)
    repeats: collections.Counter[tuple[float, float]] = collections.Counter()
    for spend in spends:  # Joined, so that ε does not depend on how a run was cut into calls.
        repeats[spend[:2]] += spend.repeats
    spends = tuple(
        Spend(*mechanism, count) for mechanism, count in sorted(repeats.items()) if count
    )
    if not spends:
        return 0.0
    # Below this noise ε is in the thousands, and the accountant's numbers overflow.
    if delta == 0 or any(spend.noise_multiplier < NOISE_RANGE[0] for spend in spends):
        return math.inf
    return float(loss_distribution(spends, neighbours).get_epsilon_for_delta(delta))


def epsilon_upper_bound(config: DPConfig, delta: float = 1e-5, neighbours: str = "add") -> float:
    """The ε that correct DP-SGD guarantees. `replace` and `flip` get the replace-one ε."""
    return epsilon_spent([spend_of(config)], delta, neighbours)


def calibrate_noise(
    config: DPConfig, epsilon: float, delta: float = 1e-5, neighbours: str = "add"
) -> DPConfig:
    """The same run with about the least noise whose ε is at most `epsilon`."""
    noise_multiplier = noise_for(spend_of(config), epsilon, delta, neighbours)
    return dataclasses.replace(config, noise_multiplier=noise_multiplier)


def noise_for(
    spend: Spend, epsilon: float, delta: float, neighbours: str = "add", spent: Sequence[Spend] = ()
) -> float:
    """The noise multiplier with which `spend`, on top of what is `spent`, stays within ε."""
    require_number("epsilon", epsilon)
    require_number("delta", delta, below=1)

    def excess(noise_multiplier: float) -> float:
        run = spend._replace(noise_multiplier=noise_multiplier)
        return epsilon_spent([*spent, run], delta, neighbours) - epsilon

    noise_multiplier = least_noise(excess)
    if math.isinf(noise_multiplier):
        before = (
            f": {epsilon_spent(spent, delta, neighbours):.3g} is spent already" if spent else ""
        )
        raise SettingError(f"No noise multiplier reaches ε = {epsilon:g}{before}.")
    return noise_multiplier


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
