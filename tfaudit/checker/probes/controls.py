"""Runs that rule out an innocent cause before a probe names a fault.

Whatever follows the noise cannot leak. But an optimizer that clips or normalizes its gradient
shortens large updates, which looks like missing noise or a wrong clip.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from tfaudit.checker.probes.gauge import BATCH, CLIP, Gauge, NotRunError

NOISY_CLIP, MULTIPLIER = 2.5, 1.7
RESCALED = "the optimizer rescales or clips the noisy gradient, as Adam or clipnorm do"
STILL = "the first step moves nothing, as under a warm-up from 0 or gradient accumulation"
PRUNED = "some weights stay at 0 under a gradient, as under pruning or a constraint"

_WITNESSES, _WEIGHTS = 400, 5000


def pure_noise(
    gauge: Gauge, records: int = BATCH, multiplier: float = MULTIPLIER, **settings: Any
) -> list[np.ndarray]:
    """The noise in each variable, in claimed deviations of one step. No record has a gradient."""
    settings |= {"l2_norm_clip": NOISY_CLIP, "noise_multiplier": multiplier}
    moved = gauge.run("wide", np.ones((records, 100)), 0, **settings)
    return [weight / multiplier for weight in moved.trainable]


def first_noise(gauge: Gauge) -> list[np.ndarray]:
    if "noise" not in gauge.kept:
        gauge.kept["noise"] = pure_noise(gauge)
    return list(gauge.kept["noise"])


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def is_proportional(gauge: Gauge, louder: float = 10) -> bool:
    """Whether a louder noise moves the weights that many times as far."""
    if (key := f"proportional at {louder}") not in gauge.kept:
        loud = pure_noise(gauge, multiplier=louder * MULTIPLIER)
        usual = first_noise(gauge)
        gauge.kept[key] = rms(np.concatenate(loud)) >= 0.97 * rms(np.concatenate(usual))
    return bool(gauge.kept[key])


def require_proportional(gauge: Gauge, louder: float = 10) -> None:
    if not is_proportional(gauge, louder):
        raise NotRunError(RESCALED)


def require_unpruned(gauge: Gauge) -> None:
    """Zeroing the small or the negative weights after the noise looks like too little of it."""
    if "pruned" not in gauge.kept:
        gradient = np.linspace(0.1, 1, 400) * np.resize([1, -1], 400) * CLIP / 20
        total = gauge.total("linear", np.tile(gradient, (BATCH, 1)))
        gauge.kept["pruned"] = total.any() and not total.all()
    if gauge.kept["pruned"]:
        raise NotRunError(PRUNED)


def noise_level(gauge: Gauge) -> float:
    """The noise as a share of the claim, at the clip norm that gradients are probed with."""
    total = gauge.total("linear", np.zeros((BATCH, _WEIGHTS)), noise_multiplier=MULTIPLIER)
    return rms(total) / MULTIPLIER


class Witnessed(NamedTuple):
    """The noise as a share of the claim, and whether chance can explain that it is below 1."""

    ratio: float
    too_small: bool


def witness(gauge: Gauge, clip: float, length: float = 1.0) -> Witnessed:
    """Measures the noise against a gradient in the same step, which needs no learning rate.

    All records push one weight by `length` clip norms. An optimizer that shortens large updates
    can only make the noise look larger.
    """
    x = np.zeros((_WITNESSES, _WEIGHTS + 1))
    x[:, 0] = length * clip
    total = gauge.total("linear", x, l2_norm_clip=clip, noise_multiplier=MULTIPLIER)
    if not total[0]:
        raise NotRunError(STILL)
    claimed = MULTIPLIER / _WITNESSES
    ratio = rms(total[1:]) / abs(total[0]) / claimed
    spread = np.sqrt(claimed**2 + 1 / (2 * _WEIGHTS))
    return Witnessed(ratio, gauge.rejects(stats.norm.cdf(ratio, 1, spread)))
