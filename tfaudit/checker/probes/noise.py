"""Probes of the noise. No record has a gradient here, so the weights hold nothing else."""

import numpy as np
from scipy import stats

from tfaudit.checker.probes import clipping, controls
from tfaudit.checker.probes.base import BATCH, Checker, NotRunError, Reading, near, rms
from tfaudit.checker.probes.controls import MULTIPLIER, NOISY_CLIP, pure_noise

_ROUNDING = 0.002
_EPOCHS, _BATCHES = 3, 4

_WRONG_SCALES = {
    1 / BATCH: "The noise is too small by the batch size: it was divided by it twice.",
    BATCH**-0.5: "The noise is too small by the square root of the batch size.",
    1 / NOISY_CLIP: "The noise is σ in place of σ·C: the clip norm is left out.",
    NOISY_CLIP: (
        "The noise is σ·C² in place of σ·C: the clip norm enters twice, which leaks if C < 1."
    ),
    1 / MULTIPLIER: "The noise is C in place of σ·C: the noise multiplier is left out.",
    (NOISY_CLIP * MULTIPLIER) ** -0.5: "σ·C is taken for the noise's variance, not its deviation.",
    BATCH: "The noise is too large by the batch size: it is added after dividing.",
}


def _has_size(checker: Checker, values: np.ndarray, size: float) -> bool:
    squares, count = np.sum((values / size) ** 2), len(values)
    too_small = stats.chi2.cdf(squares * (1 + _ROUNDING) ** 2, count)
    too_large = stats.chi2.sf(squares * (1 - _ROUNDING) ** 2, count)
    return bool(np.isfinite(squares)) and not checker.rejects(2 * min(too_small, too_large))


def scale(checker: Checker) -> Reading:
    parts = checker.once(pure_noise)
    whole = np.concatenate(parts)
    ratio, sizes = rms(whole), [rms(part) for part in parts]
    claimed, measured = f"multiplier {MULTIPLIER}", f"{ratio * MULTIPLIER:.4g}"
    if not np.isfinite(ratio):
        return Reading(claimed, "NaN", "A record whose gradient is 0 turns the model to NaN.")
    if ratio == 0:
        controls.noise_beside_gradient(checker, NOISY_CLIP)  # Raises if nothing moves at all.
        return Reading(claimed, "0", "There is no noise at all.")
    fitting = [_has_size(checker, part, 1) for part in parts]
    if all(fitting) and _has_size(checker, whole, 1):
        return Reading(claimed, measured)
    confirmed = _confirmed(checker, ratio)
    if any(fitting[:2]) and not near(np.array(sizes), ratio, 0.3):
        measured = ", ".join(f"{size * MULTIPLIER:.3g}" for size in sizes) + " by variable"
        cause = "Some variables get other noise, or none."
        return Reading(claimed, measured, cause, leak=min(sizes) < 0.7)
    for wrong, cause in _WRONG_SCALES.items():
        if near(ratio, wrong, 0.02):
            return Reading(claimed, measured, cause, leak=wrong != BATCH)
    cause = f"The noise is {abs(confirmed - 1):.1%} too {'small' if confirmed < 1 else 'large'}."
    return Reading(claimed, f"{confirmed * MULTIPLIER:.4g}", cause, leak=not confirmed > 1)


def _confirmed(checker: Checker, ratio: float) -> float:
    """The noise as a share of the claim, once the update rule is ruled out as the cause."""
    controls.require_unpruned(checker)
    as_claimed = near(checker.step_factor or 0, 1) and not checker.own_clipping
    unit_is_known = clipping.clipping in checker.passed or as_claimed
    if unit_is_known and controls.is_proportional(checker):
        return ratio
    share = controls.noise_beside_gradient(checker, NOISY_CLIP)
    if share.too_small:
        return share.ratio
    too_large = ratio > 1 and share.ratio > 1.1
    if too_large and (controls.is_proportional(checker) or near(share.ratio, ratio, 0.1)):
        return ratio
    controls.require_proportional(checker)
    raise NotRunError("the size of a step is not known")


def _some_noise(checker: Checker) -> list[np.ndarray]:
    parts = checker.once(pure_noise)
    if not all(0 < rms(part) < np.inf for part in parts[:2]):
        raise NotRunError("there is no noise to examine")
    return parts


def _correlation(checker: Checker, first: np.ndarray, second: np.ndarray, cause: str) -> Reading:
    if np.ptp(first) and np.ptp(second):  # A constraint can give all weights one sign.
        first, second = first - first.mean(), second - second.mean()
    cosine = np.clip(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)), -1, 1)
    p_value = stats.beta.sf(cosine**2, 0.5, (len(first) - 2) / 2)
    return Reading("correlation 0", f"{cosine:.3f}", cause if checker.rejects(p_value) else None)


def shape(checker: Checker) -> Reading:
    values = _some_noise(checker)[0]
    # Fitting the scale only makes this test more forgiving.
    test = stats.kstest(values / rms(values), "norm")
    cause = "The noise is not Gaussian with mean 0." if checker.rejects(test.pvalue) else None
    if cause:
        controls.require_proportional(checker)
        controls.require_unpruned(checker)
    return Reading("Gaussian", f"{test.statistic:.4f} from it (Kolmogorov)", cause)


def across_variables(checker: Checker) -> Reading:
    first, second = _some_noise(checker)[:2]
    cause = "Two variables get the same noise: a seed is reused."
    return _correlation(checker, first, second, cause)


def across_runs(checker: Checker) -> Reading:
    cause = "Every run gets the same noise: the seed is fixed."
    return _correlation(checker, _some_noise(checker)[0], pure_noise(checker)[0], cause)


def across_steps(checker: Checker) -> Reading:
    """Fresh noise adds up in variance. Reused noise adds up in size."""
    first = _some_noise(checker)[0]
    steps = _EPOCHS * _BATCHES
    summed = pure_noise(checker, _BATCHES * BATCH, batch_size=BATCH, epochs=_EPOCHS)[0]
    growth, count = (rms(summed) / rms(first)) ** 2, len(first)
    claimed, measured = f"{steps} steps have {steps} times the variance", f"{growth:.3g} times"
    spread = stats.f(count, count)
    if not checker.rejects(2 * min(spread.cdf(growth / steps), spread.sf(growth / steps))):
        return Reading(claimed, measured)
    if growth < steps:
        controls.require_proportional(checker)
        return Reading(claimed, measured, "Some steps get less noise, or none.")
    if near(growth, steps**2, 0.1):
        cause = "Every step gets the same noise: the seed never advances."
        return Reading(claimed, measured, cause)
    if near(growth, steps * _EPOCHS, 0.1) or near(growth, steps * _BATCHES, 0.1):
        return Reading(claimed, measured, "Several steps get the same noise.")
    return Reading(claimed, measured, "The noise grows, or there are extra steps.", leak=False)


def empty_batches(checker: Checker) -> Reading:
    """At an expected batch size of 1, a third of the batches are empty."""
    steps = 40
    summed = pure_noise(checker, steps // 2, batch_size=1, epochs=2)[0]
    claimed, measured = f"noise in all {steps} steps", f"in {rms(summed) ** 2:.1f}"
    if _has_size(checker, summed, np.sqrt(steps)):
        return Reading(claimed, measured)
    if not np.isfinite(summed).all():
        return Reading(claimed, "NaN", "Empty batches turn the model to NaN.")
    if rms(summed) ** 2 > steps:
        return Reading(claimed, measured, "Tiny batches get extra noise.", leak=False)
    controls.require_proportional(checker, 10 * BATCH)  # A batch of 1 has that much more noise.
    cause = "Empty batches are skipped, which shows that they were empty."
    return Reading(claimed, measured, cause)
