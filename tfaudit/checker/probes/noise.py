"""Probes of the noise. No record has a gradient here, so the weights hold nothing else."""

import numpy as np
from scipy import stats

from tfaudit.checker.probes.controls import (
    MULTIPLIER,
    NOISY_CLIP,
    RESCALED,
    first_noise,
    is_proportional,
    pure_noise,
    require_proportional,
    require_unpruned,
    rms,
    witness,
)
from tfaudit.checker.probes.gauge import BATCH, Gauge, NotRunError, Reading, near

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


def _has_size(gauge: Gauge, values: np.ndarray, size: float) -> bool:
    squares, count = np.sum((values / size) ** 2), len(values)
    too_small = stats.chi2.cdf(squares * (1 + _ROUNDING) ** 2, count)
    too_large = stats.chi2.sf(squares * (1 - _ROUNDING) ** 2, count)
    return bool(np.isfinite(squares)) and not gauge.rejects(2 * min(too_small, too_large))


def scale(gauge: Gauge) -> Reading:
    parts = first_noise(gauge)
    whole = np.concatenate(parts)
    ratio, sizes = rms(whole), [rms(part) for part in parts]
    claimed, measured = f"multiplier {MULTIPLIER}", f"{ratio * MULTIPLIER:.4g}"
    if not np.isfinite(ratio):
        return Reading(claimed, "NaN", "A record whose gradient is 0 turns the model to NaN.")
    if ratio == 0:
        witness(gauge, NOISY_CLIP)  # It raises if gradients move nothing either.
        return Reading(claimed, "0", "There is no noise at all.")
    fitting = [_has_size(gauge, part, 1) for part in parts]
    if all(fitting) and _has_size(gauge, whole, 1):
        return Reading(claimed, measured)
    confirmed = _confirmed(gauge, ratio)
    if any(fitting[:2]) and not near(np.array(sizes), ratio, 0.3):
        measured = ", ".join(f"{size * MULTIPLIER:.3g}" for size in sizes) + " by variable"
        return Reading(
            claimed, measured, "Some variables get other noise, or none.", min(sizes) < 0.7
        )
    for wrong, cause in _WRONG_SCALES.items():
        if near(ratio, wrong, 0.02):
            return Reading(claimed, measured, cause, leak=wrong != BATCH)
    cause = f"The noise is {abs(confirmed - 1):.1%} too {'small' if confirmed < 1 else 'large'}."
    return Reading(claimed, f"{confirmed * MULTIPLIER:.4g}", cause, leak=not confirmed > 1)


def _confirmed(gauge: Gauge, ratio: float) -> float:
    """The noise as a share of the claim, once the update rule is ruled out as the cause."""
    require_unpruned(gauge)
    as_claimed = near(gauge.kept.get("scale", 0), 1) and "own clipping" not in gauge.kept
    unit_is_known = "clipping" in gauge.passed or as_claimed
    if unit_is_known and is_proportional(gauge):
        return ratio
    witnessed = witness(gauge, NOISY_CLIP)
    if witnessed.too_small:
        return witnessed.ratio
    too_large = ratio > 1 and witnessed.ratio > 1.1
    if too_large and (is_proportional(gauge) or near(witnessed.ratio, ratio, 0.1)):
        return ratio
    raise NotRunError("the size of a step is not known" if is_proportional(gauge) else RESCALED)


def _some_noise(gauge: Gauge) -> list[np.ndarray]:
    parts = gauge.kept.get("noise")
    if parts is None or not all(0 < rms(part) < np.inf for part in parts[:2]):
        raise NotRunError("there is no noise to examine")
    return parts


def _correlation(gauge: Gauge, first: np.ndarray, second: np.ndarray, cause: str) -> Reading:
    if np.ptp(first) and np.ptp(second):  # A constraint can give all weights one sign.
        first, second = first - first.mean(), second - second.mean()
    cosine = float(
        np.clip(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)), -1, 1)
    )
    p_value = stats.beta.sf(cosine**2, 0.5, (len(first) - 2) / 2)
    return Reading("correlation 0", f"{cosine:.3f}", cause if gauge.rejects(p_value) else None)


def shape(gauge: Gauge) -> Reading:
    values = _some_noise(gauge)[0]
    # Fitting the scale only makes this test more forgiving.
    test = stats.kstest(values / rms(values), "norm")
    cause = "The noise is not Gaussian with mean 0." if gauge.rejects(test.pvalue) else None
    if cause:
        require_proportional(gauge)
        require_unpruned(gauge)
    return Reading("Gaussian", f"{test.statistic:.4f} from it (Kolmogorov)", cause)


def across_variables(gauge: Gauge) -> Reading:
    first, second = _some_noise(gauge)[:2]
    return _correlation(gauge, first, second, "Two variables get the same noise: a seed is reused.")


def across_runs(gauge: Gauge) -> Reading:
    first = _some_noise(gauge)[0]
    return _correlation(
        gauge, first, pure_noise(gauge)[0], "Every run gets the same noise: the seed is fixed."
    )


def across_steps(gauge: Gauge) -> Reading:
    """Fresh noise adds up in variance. Reused noise adds up in size."""
    first = _some_noise(gauge)[0]
    gauge.needs("divisor")
    steps = _EPOCHS * _BATCHES
    summed = pure_noise(gauge, _BATCHES * BATCH, batch_size=BATCH, epochs=_EPOCHS)[0]
    growth, count = (rms(summed) / rms(first)) ** 2, len(first)
    claimed, measured = f"{steps} steps have {steps} times the variance", f"{growth:.3g} times"
    spread = stats.f(count, count)
    if not gauge.rejects(2 * min(spread.cdf(growth / steps), spread.sf(growth / steps))):
        return Reading(claimed, measured)
    if growth < steps:
        require_proportional(gauge)
        return Reading(claimed, measured, "Some steps get less noise, or none.")
    if near(growth, steps**2, 0.1):
        return Reading(
            claimed, measured, "Every step gets the same noise: the seed never advances."
        )
    reused = near(growth, steps * _EPOCHS, 0.1) or near(growth, steps * _BATCHES, 0.1)
    cause = (
        "Several steps get the same noise."
        if reused
        else "The noise grows, or there are extra steps."
    )
    return Reading(claimed, measured, cause, leak=reused)


def empty_batches(gauge: Gauge) -> Reading:
    """At an expected batch size of 1, a third of the batches are empty."""
    gauge.needs("step size", "noise scale", "noise across steps")
    steps = 40
    summed = pure_noise(gauge, steps // 2, batch_size=1, epochs=2)[0]
    claimed, measured = f"noise in all {steps} steps", f"in {rms(summed) ** 2:.1f}"
    if _has_size(gauge, summed, np.sqrt(steps)):
        return Reading(claimed, measured)
    if not np.isfinite(summed).all():
        return Reading(claimed, "NaN", "Empty batches turn the model to NaN.")
    if rms(summed) ** 2 > steps:
        return Reading(claimed, measured, "Tiny batches get extra noise.", leak=False)
    require_proportional(gauge, 10 * BATCH)  # A batch of 1 has that much more noise.
    return Reading(
        claimed, measured, "Empty batches are skipped, which shows that they were empty."
    )
