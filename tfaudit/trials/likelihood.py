"""What the changes of a candidate's logits say about whether it was trained on. NumPy only.

Let z be one step's change along the candidate's gradient, in deviations of that step's noise. A
member joins the step with probability q, and then adds 1/σ to z. So the log of the likelihood
ratio is the sum over the steps of log(1 − q + q·exp(z/σ − 1/(2σ²))). Its part that is linear in z
shows in the final model. The rest, the *remainder*, shows only in the checkpoints.
"""

import math

import numpy as np
from scipy import ndimage

_LEAST_NOISE = 0.25
_STEPS_ALIKE = 9  # So many steps in a row are taken to have about the same noise.
FEWEST_STEPS = 8


def along_gradient(moved: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """How far inputs moved the way that each label pushes them. All are [..., class, input]."""
    chances = np.exp(np.fmax(logits - logits.max(-2, keepdims=True), -6))
    chances /= chances.sum(-2, keepdims=True)
    lengths = np.sqrt(1 - 2 * chances + (chances**2).sum(-2, keepdims=True))
    return (moved - (chances * moved).sum(-2, keepdims=True)) / lengths


def centred(moved: np.ndarray) -> np.ndarray:
    """What all classes or all inputs share comes from the biases, and tells of no candidate."""
    moved = moved - moved.mean(-2, keepdims=True)
    return moved - moved.mean(-1, keepdims=True)


def shrunk(ratios: np.ndarray, samples: float) -> np.ndarray:
    """Estimates of variances that average 1, without the spread that chance gives them."""
    return 1 + (ratios - 1) * np.clip(1 - 2 / samples / (ratios.var() + 1e-30), 0, 0.99)


def standardised(pushed: np.ndarray) -> np.ndarray:
    """Each z less its mean, from changes [step, candidate] of any scale. Idle steps go."""
    z = np.nan_to_num(pushed[pushed.any(1)].astype(float), posinf=0, neginf=0)
    if len(z) < FEWEST_STEPS:
        return z[:0]
    z -= z.mean(0)  # The final score has that, and knows how much of it is drift.
    z[1:] -= z[:-1] * np.vdot(z[1:], z[:-1]) / (np.vdot(z, z) + 1e-300)  # What momentum repeats.
    squares = ndimage.uniform_filter1d((z**2).mean(1), _STEPS_ALIKE)
    z /= np.sqrt(np.abs(squares) + 1e-300)[:, None]
    # A member's steps vary a little more than others'. Where candidates differ by far more than
    # that anyway, as behind a hidden layer, this gives up that sign so as not to be misled.
    return z / np.sqrt(shrunk(z.var(0), len(z)))


def remainder(z: np.ndarray, rate: float, noise_multiplier: float) -> np.ndarray:
    """Summed over the steps, in the units of z: with the sum of z, it ranks as the ratio does.

    It averages 0 for a candidate that was left out. For shuffled batches it is near enough.
    """
    shift, odds = 1 / max(noise_multiplier, _LEAST_NOISE), math.log(rate / max(1 - rate, 1e-9))

    def log_ratio(z: np.ndarray) -> np.ndarray:  # But for a constant.
        return np.log1p(np.exp(np.minimum(odds + shift * z - shift**2 / 2, 700)))

    points, weights = np.polynomial.hermite_e.hermegauss(64)
    mean, slope = np.stack([weights, weights * points]) @ log_ratio(points) / weights.sum()
    return ((log_ratio(z) - mean) / slope - z).sum(0)
