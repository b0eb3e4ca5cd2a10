"""The ε of many steps, with every truncation and rounding error charged to δ.

An FFT adds up the steps' privacy losses. Its error is about 1e-16 times the number of steps, which
would swamp a small δ. So each loss is first weighted by e^(tilt·loss). That commutes with adding,
and moves the bulk of the distribution to where ε lies; the error is then a share of δ.
"""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, optimize, special

from tfaudit.mechanism.privacy_loss import ROUNDING, Losses, Pair

LEAST_DELTA = 1e-250  # Below this, chances that matter would underflow.
_NEGLIGIBLE = 1e-10  # The share of a tail that is cut off, and charged.
_DENSE_POINTS = 8192  # For all kinds of step together.
_FFT_POINTS = 2**21  # Likewise.


def epsilon_of(steps: Sequence[tuple[Pair, int]], delta: float, width: float) -> float:
    """An upper bound on the ε of these pairs, each repeated, from a lattice at least this wide."""
    count = sum(repeats for _, repeats in steps)
    reach = -special.ndtri_exp(math.log(delta) + math.log(_NEGLIGIBLE / count))
    dense, room = max(_DENSE_POINTS // len(steps), 128), _FFT_POINTS // (len(steps) + 1)
    best = math.inf
    for _ in range(4):
        parts = [(pair.discretized(width, dense, reach), repeats) for pair, repeats in steps]
        total = _Sum(parts, width, delta)
        best = min(best, total.chernoff_epsilon)
        if total.size <= room:
            return max(min(best, total.epsilon()), 0.0)
        width *= 1.25 * total.size / room
    return max(best, 0.0)


class _Sum:
    """The sum of independent losses, in a window of the lattice that holds its tilted bulk."""

    def __init__(self, parts: list[tuple[Losses, int]], width: float, delta: float) -> None:
        self._parts, self._width = parts, width
        self._delta = delta - sum(repeats * losses.infinite for losses, repeats in parts)
        self._tilt, chernoff = _minimum(self._chernoff_bound)
        self._log_scale = self._cumulant(self._tilt)
        # Each tilted chance is the exponential of a few terms, none above 745 or the cumulant.
        count = sum(repeats for _, repeats in parts)
        self._log_slack = 4 * ROUNDING * (1000 * count + abs(self._log_scale))
        self.chernoff_epsilon = (chernoff + self._log_slack / self._tilt) * width
        self._first = math.floor(-self._tail_bound(-1))
        self.size = math.ceil(max(self._tail_bound(1), chernoff)) - self._first + 2

    def _cumulant(self, tilt: float) -> float:
        return sum(repeats * _cumulant(losses, tilt) for losses, repeats in self._parts)

    def _chernoff_bound(self, tilt: float) -> float:
        """A valid ε in lattice widths, since 1 - e^-x ≤ e^(a·x)·a^a/(a+1)^(a+1) for any order a."""
        order = tilt / self._width
        factor = -order * math.log1p(1 / order) - math.log1p(order)
        return (self._cumulant(tilt) + factor - math.log(self._delta)) / tilt

    def _tail_bound(self, sign: int) -> float:
        """How far the tilted sum reaches in this direction, but for a negligible chance."""
        offset = self._log_scale + math.log(_NEGLIGIBLE)
        return _minimum(lambda by: (self._cumulant(self._tilt + sign * by) - offset) / by)[1]

    def epsilon(self) -> float:
        size = fft.next_fast_len(self.size, real=True)
        points = self._first + np.arange(size, dtype=float)
        log_weights = self._log_scale + self._log_slack - self._tilt * points
        chances = np.exp(np.minimum(np.log(self._tilted_chances(size)) + log_weights, 0))
        beyond = _NEGLIGIBLE * math.exp(min(log_weights[-1], 0))
        delta = self._delta * (1 - size * ROUNDING) - beyond
        shares = -np.expm1(-self._width * np.arange(size))

        def delta_at(index: int) -> float:
            return float(np.sum(chances[index:] * shares[: size - index]))

        index = bisect.bisect(range(size), False, key=lambda at: delta_at(at) <= delta)
        if index in (0, size):
            return math.inf if index else self._first * self._width
        low, high = delta_at(index), delta_at(index - 1)  # In between, δ is linear in e^ε.
        back = math.log1p(-shares[1] * (delta - low) / (high - low))
        return float(points[index] * self._width + back)

    def _tilted_chances(self, size: int) -> np.ndarray:
        """An upper bound at each point of the window. What wraps around only adds to it."""
        # Each of an FFT's log₂(size) passes adds a few roundings of its input's sum, which is 1.
        error = 8 * ROUNDING * math.log2(2 * size)
        frequencies = np.arange(size // 2 + 1)
        spectrum = np.ones(len(frequencies), complex)
        ceiling, growth = np.ones(len(frequencies)), np.ones(len(frequencies))
        for losses, repeats in sorted(self._parts, key=lambda part: -part[1]):
            logs = losses.log_chances + self._tilt * losses.points - _cumulant(losses, self._tilt)
            one = fft.rfft(np.bincount(losses.points % size, np.exp(logs), size))[frequencies]
            most = np.abs(one) + error
            ceiling, growth = ceiling * most**repeats, growth + repeats / most
            live = ceiling > ROUNDING**2  # The others are not worth their powers.
            frequencies, ceiling, growth = frequencies[live], ceiling[live], growth[live]
            spectrum = spectrum[live] * one[live] ** repeats
        whole = np.zeros(size // 2 + 1, complex)
        whole[frequencies] = spectrum
        # A product of factors that are each off by `error` is off by error·Σ product/factor, and
        # the inverse FFT averages that over the frequencies, of which these are half.
        allowance = 2 * error * np.sum(ceiling * growth) / size + ROUNDING**2
        return np.maximum(np.roll(fft.irfft(whole, size), -self._first % size), 0) + allowance


def _cumulant(losses: Losses, tilt: float) -> float:
    logs = losses.log_chances + tilt * losses.points
    top = logs.max()
    return float(top + np.log(np.exp(logs - top).sum()))


def _minimum(bound: Callable[[float], float]) -> tuple[float, float]:
    """A good tilt, and its bound. Every tilt gives a valid one."""
    found = optimize.minimize_scalar(
        lambda log: math.asinh(bound(math.exp(log))), bounds=(-25, 3), options={"xatol": 0.02}
    )
    return math.exp(found.x), bound(math.exp(found.x))
