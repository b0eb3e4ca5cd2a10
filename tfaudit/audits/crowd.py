"""The test of the sampler: guessing the coin that a Poisson-sampled crowd should hide."""

import math

import numpy as np
from scipy import special

from tfaudit.attacks.lottery import Crowd
from tfaudit.audits import power
from tfaudit.mechanism.config import DPConfig


class CrowdGuesser:
    """Guesses which label the coin chose, by the margins that earlier models had on each side."""

    def __init__(self) -> None:
        self._margins: tuple[list[float], list[float]] = [], []
        self._sums = np.zeros(2)

    def guess(self, margin: float, side: int) -> bool | None:
        """Whether it was right. None if it made no guess."""
        if not math.isfinite(margin):
            return None
        counts = list(map(len, self._margins))
        guessed = int(margin < np.mean(self._sums / counts)) if all(counts) else None
        self._margins[side].append(margin)
        self._sums[side] += margin
        return None if guessed is None else guessed == side

    def hit_rate_if_shuffled(self, crowd: Crowd, config: DPConfig) -> float:
        """Shuffling takes away the variance of the crowd's sampling, and no other."""
        sampling = len(crowd.slots) * config.sampling_rate * (1 - config.sampling_rate)
        share = config.noise_multiplier / math.sqrt(config.noise_multiplier**2 + sampling)
        signal = power.Signal.between(*self._margins).surely
        rest = power.rest_beside(signal, 2 * crowd.joining * config.ideal_signal * share)
        # A shuffled record is used once an epoch, also where the last batch is short.
        uses = config.epochs / (config.sampling_rate * config.steps)
        return float(special.ndtr(uses * power.signal_with(share, signal, rest) / 2))
