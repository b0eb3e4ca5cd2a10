"""The probe of the update rule. It comes first: the others read weights as a sum of gradients."""

import contextlib

import numpy as np

from tfaudit.checker.probes.base import BATCH, CLIP, TOLERANCE, Checker, NotRunError, Reading, near
from tfaudit.checker.probes.controls import RESCALED, STILL, require_faint, require_unpruned
from tfaudit.errors import TrainerError

SHORT = 0.02  # In clip norms. Even a whole batch of such gradients needs no clipping.
MOST_STEPS = 50  # No probe that reads sizes takes more, so a later change of rate is harmless.
_LENGTHS = SHORT * np.linspace(1, 2, BATCH)


def _factors(checker: Checker, epochs: int = 1) -> np.ndarray:
    """How many times each record's short gradient was added."""
    x = np.eye(BATCH, 2 * BATCH) * _LENGTHS[:, None] * CLIP
    total = checker.total("linear", x, epochs=epochs)
    if total.any() and epochs == 1:
        require_faint(total[BATCH:], TOLERANCE * np.abs(total[:BATCH]).mean(), f"{RESCALED}; or ")
    return total[:BATCH] / _LENGTHS


def step_size(checker: Checker) -> Reading:
    """Gradients too short to clip show the learning rate and the divisor alone."""
    drawn = checker.sampler.draw(checker.config(BATCH), np.random.default_rng(0)).rows
    if sorted(drawn) != list(range(BATCH)):
        raise NotRunError("the claimed sampler has no batch that holds every record once")
    factors, claimed = _factors(checker), "each short gradient × rate / batch size"
    if not factors.any():
        if any(_factors(checker, epochs).any() for epochs in (MOST_STEPS, 20 * MOST_STEPS)):
            raise NotRunError(STILL)
        raise TrainerError("The trainer left the model unchanged. It must train it in place.")
    require_unpruned(checker)
    if near(factors, BATCH, 2 * TOLERANCE) and _expects_a_mean(checker):
        factors = _factors(checker)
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
    _require_one_rate(checker)
    worth = {epochs: float(np.median(_factors(checker, epochs))) for epochs in (3, MOST_STEPS)}
    checker.step_factor = typical
    for epochs, steps in worth.items():
        if not near(steps, epochs * typical):
            cause = (
                "It takes another number of steps, or is not plain SGD: momentum, decay or a "
                "schedule."
            )
            measured = f"{typical:.3g} and {steps:.3g} steps' worth"
            return Reading(f"1 step in 1 epoch, and {epochs} in {epochs}", measured, cause, False)
    checker.even_steps = True
    if not near(typical, 1):
        cause = "The divisor or the learning rate is not as claimed."
        if near(typical, BATCH):
            cause = "The sum is not divided by the batch size."
        return Reading(claimed, f"{typical:.3g} times that", cause, leak=False)
    return Reading(claimed, f"{typical:.4f} times that")


def _expects_a_mean(checker: Checker) -> bool:
    """A `train_step` may count on `compile` to average, as it does with Keras's own losses."""
    checker.compiled_mean, fits = True, False
    with contextlib.suppress(NotRunError):
        fits = near(_factors(checker), 1, 2 * TOLERANCE)
    checker.compiled_mean = fits
    return fits


def _require_one_rate(checker: Checker) -> None:
    """Two kernels and a bias get the same gradient."""
    means = [weight.mean() for weight in checker.train("wide", np.ones((BATCH, 1))).trainable]
    if np.ptp(means) > TOLERANCE * np.abs(means).max() + 1e-4:
        raise NotRunError("the variables have different learning rates")
