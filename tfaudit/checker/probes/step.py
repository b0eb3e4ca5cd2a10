"""The probe of the update rule. It comes first: the others read weights as a sum of gradients."""

import contextlib

import numpy as np

from tfaudit.checker.probes.controls import RESCALED, STILL, require_unpruned
from tfaudit.checker.probes.gauge import (
    BATCH,
    CLIP,
    TOLERANCE,
    Gauge,
    NotRunError,
    Reading,
    near,
    require_faint,
)
from tfaudit.errors import TrainerError

SHORT = 0.02  # In clip norms. Even a whole batch of such gradients needs no clipping.
MOST_STEPS = 50  # No probe that reads sizes takes more, so a later change of rate is harmless.
UNEVEN = "the steps differ in size, as under momentum, weight decay, averaging or a schedule"

_LENGTHS = SHORT * np.linspace(1, 2, BATCH)


def _factors(gauge: Gauge, epochs: int = 1) -> np.ndarray:
    """How many times each record's short gradient was added."""
    x = np.eye(BATCH, 2 * BATCH) * _LENGTHS[:, None] * CLIP
    total = gauge.total("linear", x, epochs=epochs)
    if total.any() and epochs == 1:
        try:
            require_faint(total[BATCH:], TOLERANCE * np.abs(total[:BATCH]).mean())
        except NotRunError as error:
            raise NotRunError(f"{RESCALED}; or {error}") from None
    return total[:BATCH] / _LENGTHS


def step_size(gauge: Gauge) -> Reading:
    """Gradients too short to clip show the learning rate and the divisor alone."""
    factors, claimed = _factors(gauge), "each short gradient × rate / batch size"
    if not factors.any():
        if any(_factors(gauge, epochs).any() for epochs in (MOST_STEPS, 20 * MOST_STEPS)):
            raise NotRunError(STILL)
        raise TrainerError("The trainer left the model unchanged. It must train it in place.")
    require_unpruned(gauge)
    if near(factors, BATCH, 2 * TOLERANCE) and _expects_a_mean(gauge):
        factors = _factors(gauge)
    typical = float(np.median(factors))
    if not near(factors, typical, 2 * TOLERANCE):
        measured = f"from {factors.min():.3g} to {factors.max():.3g} times that"
        used = np.abs(factors) >= TOLERANCE * np.abs(factors).max()
        if not used.all():
            cause = "A full batch misses records: they are dropped, or drawn with replacement."
            # To hold records out, as for validation, is no leak. To use some twice is.
            return Reading(claimed, measured, cause, not near(factors[used], factors.max(), 0.1))
        cause = (
            "Short gradients are rescaled: they are normalized, or clipped far below the clip "
            "norm, or the optimizer is not plain SGD."
        )
        return Reading(claimed, measured, cause, leak=False)
    _require_one_rate(gauge)
    worth = {epochs: float(np.median(_factors(gauge, epochs))) for epochs in (3, MOST_STEPS)}
    gauge.scale = gauge.kept["scale"] = typical
    for epochs, steps in worth.items():
        if not near(steps, epochs * typical):
            cause = (
                "It takes another number of steps, or is not plain SGD: momentum, decay or a "
                "schedule."
            )
            measured = f"{typical:.3g} and {steps:.3g} steps' worth"
            return Reading(f"1 step in 1 epoch, and {epochs} in {epochs}", measured, cause, False)
    gauge.kept["even steps"] = True
    if not near(typical, 1):
        cause = "The divisor or the learning rate is not as claimed."
        if near(typical, BATCH):
            cause = "The sum is not divided by the batch size."
        return Reading(claimed, f"{typical:.3g} times that", cause, leak=False)
    return Reading(claimed, f"{typical:.4f} times that")


def _expects_a_mean(gauge: Gauge) -> bool:
    """A `train_step` may count on `compile` to average, as it does with Keras's own losses."""
    gauge.compiled_mean, fits = True, False
    with contextlib.suppress(NotRunError):
        fits = near(_factors(gauge), 1, 2 * TOLERANCE)
    gauge.compiled_mean = fits
    return fits


def _require_one_rate(gauge: Gauge) -> None:
    """Two kernels and a bias get the same gradient."""
    moved = gauge.run("wide", np.ones((BATCH, 1)))
    means = np.array([weight.mean() for weight in moved.trainable])
    if np.ptp(means) > TOLERANCE * np.abs(means).max() + 1e-4:
        raise NotRunError("the variables have different learning rates")
