"""Shuffled batches."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.mechanism.samplers.base import Sampler, Schedule, Spend

if TYPE_CHECKING:
    from tfaudit.mechanism.config import DPConfig


class Shuffle(Sampler):
    """Each epoch uses every record once, in a new order. It gets no credit for amplification."""

    name, adjective, fixed_size = "shuffle", "shuffled", True

    def draw(self, config: DPConfig, rng: np.random.Generator) -> Schedule:
        rows = np.concatenate([rng.permutation(config.size) for _ in range(config.epochs)])
        epoch, step = np.divmod(np.arange(config.steps + 1), config.steps_per_epoch)
        return Schedule(rows, epoch * config.size + step * config.batch_size)

    def spend(self, config: DPConfig, steps: int) -> Spend:
        return Spend(1.0, config.noise_multiplier, math.ceil(steps / config.steps_per_epoch))

    def round_length(self, config: DPConfig) -> int:
        return config.steps_per_epoch
