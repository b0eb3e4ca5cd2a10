"""Poisson sampling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.mechanism.samplers.base import Sampler, Schedule, Spend, most_uses

if TYPE_CHECKING:
    from tfaudit.mechanism.config import DPConfig


class Poisson(Sampler):
    """Each record joins each step by a coin of its own, which amplifies privacy."""

    name, adjective, fixed_size, independent = "poisson", "Poisson", False, True

    def draw(self, config: DPConfig, rng: np.random.Generator) -> Schedule:
        # One coin for each (step, record). Drawing the gaps between heads skips all the tails.
        coins, heads = config.steps * config.size, np.array([-1])
        while heads[-1] < coins:
            gaps = rng.geometric(config.sampling_rate, most_uses(config))
            heads = np.concatenate([heads, heads[-1] + np.cumsum(gaps)])
        heads = heads[1 : np.searchsorted(heads, coins)]
        offsets = np.searchsorted(heads, np.arange(config.steps + 1) * config.size)
        return Schedule(heads % config.size, offsets)

    def spend(self, config: DPConfig, steps: int) -> Spend:
        return Spend(config.sampling_rate, config.noise_multiplier, steps)

    def round_length(self, config: DPConfig) -> int:
        return 1

    def usual_limit(self, config: DPConfig) -> int:
        deviation = math.sqrt(config.batch_size * (1 - config.sampling_rate))
        return min(config.size, config.batch_size + math.ceil(1.7 * deviation))  # 19 in 20.
