"""Runs that rule out an innocent cause before a probe names a fault.

Whatever follows the noise cannot leak. But an optimizer that clips or normalizes its gradient
shortens large updates, which looks like missing noise or a wrong clip.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from tfaudit.checker.probes.base import BATCH, CLIP, Checker, NotRunError, rms

NOISY_CLIP, MULTIPLIER = 2.5, 1.7
RESCALED = "the optimizer rescales or clips the noisy gradient, as Adam or clipnorm do"
STILL = "the first step moves nothing, as under a warm-up from 0 or gradient accumulation"
PRUNED = "some weights stay at 0 under a gradient, as under pruning or a constraint"

_RECORDS, _WEIGHTS = 400, 5000


def pure_noise(
    checker: Checker, records: int = BATCH, multiplier: float = MULTIPLIER, **settings: float
) -> list[np.ndarray]:
    """The noise in each variable, in claimed deviations of one step. No record has a gradient."""
    settings |= {"l2_norm_clip": NOISY_CLIP, "noise_multiplier": multiplier}
    changes = checker.train("wide", np.ones((records, 100)), 0, **settings)
    return [weight / multiplier for weight in changes.trainable]


def is_proportional(checker: Checker, louder: float = 10) -> bool:
    """Whether a louder noise moves the weights that many times as far."""
    loud, usual = checker.once(pure_noise, BATCH, louder * MULTIPLIER), checker.once(pure_noise)
    return rms(np.concatenate(loud)) >= 0.97 * rms(np.concatenate(usual))


def require_proportional(checker: Checker, louder: float = 10) -> None:
    if not is_proportional(checker, louder):
        raise NotRunError(RESCALED)


def _is_pruned(checker: Checker) -> bool:
    gradient = np.linspace(0.1, 1, 400) * np.resize([1, -1], 400) * CLIP / 20
    total = checker.total("linear", np.tile(gradient, (BATCH, 1)))
    return bool(total.any() and not total.all())


def require_unpruned(checker: Checker) -> None:
    """Zeroing the small or the negative weights after the noise looks like too little of it."""
    if checker.once(_is_pruned):
        raise NotRunError(PRUNED)


def require_step_factor(checker: Checker) -> float:
    if checker.step_factor is None:
        raise NotRunError("it cannot be read unless the size of a step is known")
    return checker.step_factor


def require_faint(empty_weights: np.ndarray, limit: float, other_cause: str = "") -> None:
    """Exact readings need the noise to have been as faint as was asked."""
    if not 8 * rms(empty_weights) <= limit:
        raise NotRunError(f"{other_cause}the trainer added far more noise than it was asked for")


def noise_level(checker: Checker) -> float:
    """The noise as a share of the claim, at the clip norm that gradients are probed with."""
    total = checker.total("linear", np.zeros((BATCH, _WEIGHTS)), noise_multiplier=MULTIPLIER)
    return rms(total) / MULTIPLIER


class NoiseShare(NamedTuple):
    """The noise as a share of the claim, and whether chance can explain that it is below 1."""

    ratio: float
    too_small: bool


def noise_beside_gradient(checker: Checker, clip: float, length: float = 1.0) -> NoiseShare:
    """Measures the noise against a gradient in the same step, which needs no learning rate.

    All records push one weight by `length` clip norms. An optimizer that shortens large updates
    can only make the noise look larger.
    """
    x = np.zeros((_RECORDS, _WEIGHTS + 1))
    x[:, 0] = length * clip
    total = checker.total("linear", x, l2_norm_clip=clip, noise_multiplier=MULTIPLIER)
    if not total[0]:
        raise NotRunError(STILL)
    claimed = MULTIPLIER / _RECORDS
    ratio = rms(total[1:]) / abs(total[0]) / claimed
    spread = np.sqrt(claimed**2 + 1 / (2 * _WEIGHTS))
    return NoiseShare(ratio, checker.rejects(stats.norm.cdf(ratio, 1, spread)))
