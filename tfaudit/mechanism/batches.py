"""Which records each step uses."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.samplers.base import Schedule, most_uses

_MOST_ROWS_DRAWN = 2**22


def draw_schedule(config: DPConfig, rng: np.random.Generator) -> Schedule:
    """The batches of a whole run."""
    rows, offsets = config.sampler.draw(config, rng)
    # One length for all draws, so that XLA compiles once. No record is ever cut to fit.
    padding = -len(rows) % most_uses(config) if len(rows) else most_uses(config)
    return Schedule(np.pad(rows, (0, padding)).astype(np.int32), offsets.astype(np.int32))


def stretches(config: DPConfig) -> Iterator[DPConfig]:
    """The run in parts of whole epochs, so that a long one never holds all its batches."""
    length = max(_MOST_ROWS_DRAWN // (config.steps_per_epoch * config.batch_size), 1)
    for done in range(0, config.epochs, length):
        yield dataclasses.replace(config, epochs=min(length, config.epochs - done))


def draw_batches(config: DPConfig, seed: int | None = None) -> Iterator[np.ndarray]:
    """The row numbers of each step of a run, for loops of your own. `config.records` must be set.

    Without a seed they come from the operating system, as the accounting assumes.
    """
    rng, epoch = np.random.default_rng(seed), dataclasses.replace(config, epochs=1)
    for _ in range(config.epochs):
        rows, offsets = draw_schedule(epoch, rng)
        yield from np.split(rows, offsets)[1:-1]
