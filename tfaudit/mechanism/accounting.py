"""Upper bounds on ε, from privacy loss distributions, and the noise that meets a target."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from scipy import optimize

from tfaudit.errors import SettingError, require_number
from tfaudit.mechanism.composition import LEAST_DELTA, epsilon_of
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import ADD, Neighbours, neighbours_named
from tfaudit.mechanism.privacy_loss import Pair
from tfaudit.mechanism.samplers.base import Spend

if TYPE_CHECKING:
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

NOISE_RANGE = (0.05, 10_000.0)
_MOST_MECHANISMS = 64
_TINY_RATE = 1e-3  # Below it, a fine grid takes dp-accounting a second for each figure.


def spend_of(config: DPConfig, steps: int | None = None) -> Spend:
    """What a run, or its first steps, spend."""
    spend = config.sampler.spend(config, config.steps if steps is None else steps)
    if spend.noise_multiplier != config.noise_multiplier:  # Calibration and fit put theirs there.
        raise SettingError(f"The {config.sampling} sampler must spend in repeats, not in noise.")
    return spend


def loss_distribution(
    spends: tuple[Spend, ...], neighbours: Neighbours
) -> "PrivacyLossDistribution":
    """dp-accounting's distribution for all the spends together, for whole trade-off curves.

    Its δ is off by about 1e-16 for each step, either way. A guarantee needs `epsilon_spent`.
    """
    widths = [_grid_width(spend, 8 if spend.rate < _TINY_RATE else 40) for spend in spends]
    width, parts = max(widths), []
    for rate, noise_multiplier, repeats in map(_closed_form, spends):
        step = _one_step(rate, noise_multiplier, neighbours, width)
        parts.append(step if rate == 1 else step.self_compose(repeats))
    return functools.reduce(lambda first, second: first.compose(second), parts)


def _closed_form(spend: Spend) -> Spend:
    """Gaussians without sampling compose to one Gaussian."""
    if spend.rate < 1:
        return spend
    return Spend(spend.rate, spend.noise_multiplier / math.sqrt(spend.repeats), 1)


def _one_step(
    rate: float, noise_multiplier: float, neighbours: Neighbours, width: float
) -> "PrivacyLossDistribution":
    import dp_accounting

    return dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier,
        value_discretization_interval=width,
        sampling_prob=rate,
        neighboring_relation=dp_accounting.NeighboringRelation[neighbours.relation],
    )


def _grid_width(spend: Spend, parts: int = 40) -> float:
    """A part of one step's privacy loss. Any width is pessimistic; this one is also quick."""
    shift = (math.sqrt(spend.repeats) if spend.rate == 1 else 1) / spend.noise_multiplier
    typical = min(spend.rate * math.sqrt(math.expm1(min(shift**2, 50))), shift / 10)
    return max(typical / parts, shift * (10 + shift) / 200_000)


def epsilon_spent(spends: Iterable[Spend], delta: float, neighbours: Neighbours = ADD) -> float:
    """An ε that all the spends together are sure to keep, however small δ and however many."""
    require_number("delta", delta, zero=True, below=1)
    spends = [spend for spend in spends if spend.repeats and spend.rate]
    if not spends:
        return 0.0
    # Below this noise ε is in the hundreds at least, and means nothing.
    if delta == 0 or any(spend.noise_multiplier < NOISE_RANGE[0] for spend in spends):
        return math.inf
    if delta < LEAST_DELTA:
        raise SettingError(
            f"delta is {delta:g}, but the least that can be used is {LEAST_DELTA:g}."
        )
    return _epsilon(_joined(spends), float(delta), neighbours)


def _joined(spends: Sequence[Spend]) -> tuple[Spend, ...]:
    """Equal mechanisms as one, so that ε does not depend on how a run was cut into calls.

    Of very many, similar ones are joined too, at their highest rate and their least noise.
    """
    groups: dict[tuple[float, float], list[Spend]] = {}
    for spend in spends:
        groups.setdefault((spend.rate, spend.noise_multiplier), []).append(spend)
    spread = 1e-3
    while len(groups) > _MOST_MECHANISMS:
        groups, spread = {}, spread * 1.2
        for spend in spends:
            cell = math.log(spend.rate) // spread, math.log(spend.noise_multiplier) // spread
            groups.setdefault(cell, []).append(spend)
    columns = (zip(*group, strict=True) for _, group in sorted(groups.items()))
    return tuple(
        Spend(float(max(rates)), float(min(noises)), int(sum(repeats)))
        for rates, noises, repeats in columns
    )


@functools.lru_cache(maxsize=16)
def _epsilon(spends: tuple[Spend, ...], delta: float, neighbours: Neighbours) -> float:
    width, epsilons = max(map(_grid_width, spends)), []
    for up, down in neighbours.shifts:
        steps = [
            (Pair(rate, up / noise, down / noise), repeats)
            for rate, noise, repeats in map(_closed_form, spends)
        ]
        epsilons.append(epsilon_of(steps, delta, width))
    return max(epsilons)


def epsilon_upper_bound(
    config: DPConfig, delta: float = 1e-5, neighbours: str | Neighbours = "add"
) -> float:
    """The ε that correct DP-SGD guarantees. `replace` and `flip` get the replace-one ε."""
    return epsilon_spent([spend_of(config)], delta, neighbours_named(neighbours))


def calibrate_noise(
    config: DPConfig, epsilon: float, delta: float = 1e-5, neighbours: str | Neighbours = "add"
) -> DPConfig:
    """The same run with about the least noise whose ε is at most `epsilon`."""
    noise_multiplier = noise_for(spend_of(config), epsilon, delta, neighbours_named(neighbours))
    calibrated = dataclasses.replace(config, noise_multiplier=noise_multiplier)
    if noise_multiplier == NOISE_RANGE[0]:
        raise SettingError(
            f"This run cannot spend ε = {epsilon:g}: at δ = {delta:g}, the least noise that is "
            f"accounted ({noise_multiplier:g}) gives ε = "
            f"{epsilon_upper_bound(calibrated, delta, neighbours):.4g}. Ask for less, or set "
            "noise_multiplier."
        )
    return calibrated


def noise_for(
    spend: Spend,
    epsilon: float,
    delta: float,
    neighbours: Neighbours = ADD,
    spent: Sequence[Spend] = (),
) -> float:
    """The noise multiplier with which `spend`, on top of what is `spent`, stays within ε."""
    require_number("epsilon", epsilon)
    require_number("delta", delta, below=1)

    def excess(noise_multiplier: float) -> float:
        run = spend._replace(noise_multiplier=noise_multiplier)
        return epsilon_spent([*spent, run], delta, neighbours) - epsilon

    def library_excess(noise_multiplier: float) -> float:
        run = spend._replace(noise_multiplier=noise_multiplier)
        return float(loss_distribution((run,), neighbours).get_epsilon_for_delta(delta)) - epsilon

    if excess(NOISE_RANGE[1]) > 0:
        before = (
            f": {epsilon_spent(spent, delta, neighbours):.3g} is spent already" if spent else ""
        )
        raise SettingError(
            f"No noise multiplier up to {NOISE_RANGE[1]:,g} reaches ε = {epsilon:g} at "
            f"δ = {delta:g}{before}."
        )
    # A stored audit is known by every digit of its noise. So dp-accounting's figure leads the
    # search wherever it is quick and accurate, and ours has the last word.
    ordinary = (
        spend.rate >= _TINY_RATE and 0 < spend.repeats <= min(1e5, 1e12 * delta) and epsilon <= 500
    )
    found = least_noise(library_excess if ordinary and not spent else excess)
    return _raised_until_met(excess, found, NOISE_RANGE[1])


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
    return _raised_until_met(excess, root, high)


def _raised_until_met(excess: Callable[[float], float], noise: float, enough: float) -> float:
    while noise < enough and excess(noise) > 0:
        noise *= 1 + 2e-4
    return float(min(noise, enough))
