"""Probes of what can leak around a correct step."""

import numpy as np

from tfaudit.checker.probes.base import BATCH, CLIP, TOLERANCE, Checker, Reading, near
from tfaudit.checker.probes.controls import require_proportional


def batch_statistics(checker: Checker) -> Reading:
    """Half the features are 0 in every record. Noised statistics would not be."""
    x = np.tile(np.arange(20) % 2 * 3.0, (BATCH, 1))
    means = checker.train("batch_norm", x, noise_multiplier=1.0).non_trainable[0]
    claimed = "no statistic of the data is stored unnoised"
    if means[1::2].all() and not means[::2].any():
        cause = "BatchNormalization statistics are released without noise."
        remedy = "Make the trainer raise an error on such a model."
        return Reading(claimed, "its moving mean follows the data exactly", cause, remedy=remedy)
    return Reading(claimed, "none is")


def overflow(checker: Checker) -> Reading:
    """One finite record has an infinite gradient."""
    x, y = np.eye(BATCH), np.ones(BATCH)
    x[0, 0], y[0] = 1e30, 1e9
    total = checker.total("linear", x, y)
    claimed = f"it adds at most C = {CLIP}"
    remedy = "Let an example whose gradient is not finite add zeros."
    if not np.isfinite(total).all():
        cause = "One overflowing record turns the model to NaN, which shows that it was there."
        return Reading(claimed, "the weights are NaN", cause, remedy=remedy)
    if abs(total[0]) > 1 + TOLERANCE or not near(total[1:], 1):
        if total[1:].any() and np.abs(total).max() <= 1 + TOLERANCE:
            require_proportional(checker)
        cause = "One overflowing record changes what the others add, or the step is skipped."
        measured = f"the others add {np.median(total[1:]) * CLIP:.3g} each"
        return Reading(claimed, measured, cause, remedy=remedy)
    return Reading(claimed, f"{abs(total[0]) * CLIP:.2f}")


def regularizer(checker: Checker) -> Reading:
    """The loss is 0, and one record is long in an activity regularizer's eyes."""
    x = np.eye(1, 2 * BATCH).reshape(BATCH, 2) * 1e4
    norm = float(np.linalg.norm(checker.total("regularized", x, 0)))
    cause = "A data-dependent regularizer is added unclipped, or not with its own example."
    claimed, measured = f"it adds at most C = {CLIP}", f"{norm * CLIP:.4g}"
    return Reading(claimed, measured, None if norm <= 1 + TOLERANCE else cause)
