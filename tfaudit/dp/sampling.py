"""Which records each step uses."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfaudit.config import DPConfig

_MOST_ROWS_DRAWN = 2**22


class Schedule(NamedTuple):
    """Step t uses the records `rows[offsets[t]:offsets[t + 1]]`."""

    rows: np.ndarray
    offsets: np.ndarray


def draw_schedule(config: DPConfig, rng: np.random.Generator) -> Schedule:
    """The batches of a whole run."""
    if config.sampling == "shuffle":
        rows = np.concatenate([rng.permutation(config.size) for _ in range(config.epochs)])
        epoch, step = np.divmod(np.arange(config.steps + 1), config.steps_per_epoch)
        offsets = epoch * config.size + step * config.batch_size
    else:
        # One coin for each (step, record). Drawing the gaps between heads skips all the tails.
        coins = config.steps * config.size
        heads = np.array([-1])
        while heads[-1] < coins:
            gaps = rng.geometric(config.sampling_rate, _capacity(config))
            heads = np.concatenate([heads, heads[-1] + np.cumsum(gaps)])
        heads = heads[1 : np.searchsorted(heads, coins)]
        rows = heads % config.size
        offsets = np.searchsorted(heads, np.arange(config.steps + 1) * config.size)
    # One length for all draws, so that XLA compiles once. No record is ever cut to fit.
    padding = -len(rows) % _capacity(config) if len(rows) else _capacity(config)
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


def usual_batch_limit(config: DPConfig) -> int:
    """A size that 19 batches in 20 stay within. Larger ones take a second chunk."""
    if config.sampling == "shuffle":
        return config.batch_size
    deviation = math.sqrt(config.batch_size * (1 - config.sampling_rate))
    return min(config.size, config.batch_size + math.ceil(1.7 * deviation))


def _capacity(config: DPConfig) -> int:
    uses = config.steps * config.batch_size
    return uses + 8 * math.isqrt(uses) + 8
