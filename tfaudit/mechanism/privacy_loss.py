"""The privacy loss of one sampled Gaussian step, on a lattice and never understated."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

ROUNDING = float(np.finfo(float).eps)
_LOW_TAIL = 8.0  # Deviations. What lies further down is moved up, which costs next to nothing.


class Losses(NamedTuple):
    """A privacy loss of `points[i]` lattice widths has the chance `exp(log_chances[i])`."""

    points: np.ndarray
    log_chances: np.ndarray
    infinite: float  # The chance of a loss beyond the last point.


class Pair(NamedTuple):
    """Two outputs with unit noise. With chance `rate`, one has mean `up` and the other `-down`.

    Each shift is 0 or the same positive number. The loss rises with the output.
    """

    rate: float
    up: float
    down: float

    def discretized(self, width: float, dense: int, reach: float) -> Losses:
        """Connects the dots (Doroshenko et al., arXiv 2207.04380), out to `reach` deviations.

        Each interval's chance goes to its two ends, so that both outputs keep their mass. The
        true pair is a post-processing of the result, whichever points are chosen.
        """
        lowest = (self.up if self.rate == 1 else 0) - _LOW_TAIL
        first, last = self._loss(lowest) / width, self._loss(self.up + reach) / width
        points = _points(math.floor(first), math.ceil(last) + 1, dense)
        losses = points * width
        edges = np.concatenate([[-np.inf], self._output(losses), [np.inf]])
        chances, error = self._mass(edges, self.up, np.zeros(len(edges) - 1))
        others, other_error = self._mass(edges[1:-1], -self.down, losses[:-1])
        # The difference cancels, so it is raised by all that rounding can have taken from it.
        between = chances[1:-1]
        excess = between - others + error[1:-1] + other_error
        raised = np.clip(excess / -np.expm1(-np.diff(points) * width), 0, between)
        at_points = np.append(chances[0], raised) + np.append(between - raised, 0)
        kept = at_points > 0
        return Losses(points[kept], np.log(at_points[kept]), float(chances[-1]))

    @property
    def _log_unsampled(self) -> float:
        return math.log1p(-self.rate) if self.rate < 1 else -math.inf

    def _loss(self, output: float) -> float:
        first, second = (
            np.logaddexp(self._log_unsampled, math.log(self.rate) + mean * (output - mean / 2))
            for mean in (self.up, -self.down)
        )
        return float(first - second)

    @np.errstate(all="ignore")
    def _output(self, losses: np.ndarray) -> np.ndarray:
        """The inverse of `_loss`. It is infinite for a loss that never occurs."""
        shift, log_rate = self.up or self.down, math.log(self.rate)
        if self.up and self.down:  # sinh(shift·x - loss/2) = sinh(loss/2)·e^(shift²/2)·(1/rate - 1)
            size = np.abs(losses)
            log_sinh = size / 2 + np.log(-np.expm1(-size) / 2)
            right = log_sinh + shift**2 / 2 + self._log_unsampled - log_rate
            arcsinh = np.logaddexp(right, np.logaddexp(2 * right, 0) / 2)
            return np.sign(losses) * (size / 2 + arcsinh) / shift
        sign = 1 if self.up else -1  # e^(±loss) = 1 - rate + rate·e^(±shift·x - shift²/2)
        sampled = np.maximum(-np.expm1(self._log_unsampled - sign * losses), 0)
        return losses / shift + sign * ((np.log(sampled) - log_rate) / shift + shift / 2)

    def _mass(
        self, edges: np.ndarray, mean: float, log_scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One output's scaled chance between neighbouring edges, and a bound on its rounding."""
        mass, error = np.zeros((2, len(log_scales)))
        for centre, log_weight in ((0, self._log_unsampled), (mean, math.log(self.rate))):
            # From the nearer tail, so that small chances keep their digits.
            log_tails = np.maximum(special.log_ndtr(-np.abs(edges - centre)), -1e300)
            logs = log_scales + log_weight
            left, right = np.exp(logs + log_tails[:-1]), np.exp(logs + log_tails[1:])
            part = np.abs(left - right)
            middle = (edges[:-1] < centre) & (centre < edges[1:])
            part[middle] = np.exp(logs[middle]) - left[middle] - right[middle]
            mass += part
            # A tail is off by a few roundings of its logarithm.
            error += (
                8 * ROUNDING * (part + left * (1 - log_tails[:-1]) + right * (1 - log_tails[1:]))
            )
        return mass, error


def _points(first: int, last: int, dense: int) -> np.ndarray:
    """Every lattice point up to `dense`; further out, each is 1/`dense` beyond the one before."""
    count = math.log(max(-first, last, dense) / dense) * dense
    outer = np.rint(dense * np.exp(np.arange(count) / dense))
    side = np.concatenate([np.arange(dense), outer]).astype(np.int64)
    return np.unique(np.clip(np.concatenate([[first, last], side, -side]), first, last))
