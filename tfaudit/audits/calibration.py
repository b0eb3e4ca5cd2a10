"""Choices made on calibration trials. They decide how strong a bound is, never whether it holds."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tfaudit.bounds.curves import gaussian_shift
from tfaudit.bounds.lower import Counts, Rates, epsilon_from_rates

_SMOOTHING = 0.8
_THRESHOLDS = 300


class Aim(NamedTuple):
    """The trials a side and the α that choices are made for."""

    trials: int
    alpha: float


class Sample(NamedTuple):
    """Calibration trials of one poison size: a row of features for each model."""

    size: int
    with_poison: np.ndarray
    without: np.ndarray

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.with_poison, self.without


class Scorer(NamedTuple):
    """A weighted sum of features. A model that ended in NaN gets the score `broken`."""

    weights: np.ndarray
    broken: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        used = self.weights != 0
        with np.errstate(invalid="ignore", over="ignore"):
            scores = features[:, used] @ self.weights[used]
        return np.where(np.isnan(scores) | np.isnan(features).any(1), self.broken, scores)


class Choice(NamedTuple):
    """Everything that calibration chose.

    Attributes:
        threshold: for ε. `curve_threshold` is for the test of the whole curve.
        rare_alarms: whether false alarms are the rarer error at `threshold`, and not misses.
    """

    candidate: int
    size: int
    scorer: Scorer
    threshold: float
    curve_threshold: float
    rare_alarms: bool


def choose(candidate: int, samples: Sequence[Sample], fit: bool, aim: Aim, delta: float) -> Choice:
    """The test that promises most for this aim, from one candidate's samples in order of size."""
    scorer = _fit_scorer(samples, fit)
    sample = _best_size(samples, scorer, aim, delta)
    with_, without = scorer(sample.with_poison), scorer(sample.without)
    epsilon = functools.partial(epsilon_from_rates, delta=delta, group_size=sample.size)
    _, threshold = _best_threshold(with_, without, aim, epsilon)
    _, curve_threshold = _best_threshold(with_, without, aim, gaussian_shift)
    hits = sum(_hit_rates(side, np.array([threshold]))[0] for side in (with_, without))
    return Choice(candidate, sample.size, scorer, threshold, curve_threshold, hits < 1)


def _fit_scorer(samples: Sequence[Sample], fit: bool) -> Scorer:
    """Fisher's discriminant, or without `fit` the first feature: the attack's own score.

    All sizes share it, so that large poisons, whose effect is plain, show small ones where to look.
    """
    sides = [[side[np.isfinite(side).all(1)] for side in sample.sides] for sample in samples]
    weights = np.eye(1, samples[0].without.shape[1])[0]
    usable = [
        (s.size, a, b) for s, (a, b) in zip(samples, sides, strict=True) if min(len(a), len(b)) > 1
    ]
    if fit and usable:
        shift = sum(size * (a.mean(0) - b.mean(0)) for size, a, b in usable)
        residuals = np.concatenate([side - side.mean(0) for _, *both in usable for side in both])
        scale = residuals.std(0) + 1e-6 * np.abs(shift) + 1e-30
        correlation = (residuals / scale).T @ (residuals / scale) / len(residuals)
        ridge = np.eye(len(scale)) * len(scale) / len(residuals)
        fitted = np.linalg.solve(correlation + ridge, shift / scale) / scale
        if fitted.any():
            weights = fitted / (np.linalg.norm(fitted * scale))
    broken = np.sum([[np.isnan(side).any(1).sum() for side in s.sides] for s in samples], axis=0)
    return Scorer(weights, np.inf if broken[0] >= broken[1] else -np.inf)


def separation(sample: Sample, fit: bool) -> float:
    """How many deviations lie between the sides' scores."""
    scorer = _fit_scorer([sample], fit)
    sides = [scorer(side) for side in sample.sides]
    finite = np.concatenate([*sides, [0]])
    finite = finite[np.isfinite(finite)]
    a, b = (np.clip(s, finite.min() - 1, finite.max() + 1) for s in sides)
    return float((a.mean() - b.mean()) / (np.sqrt((a.var() + b.var()) / 2) + 1e-12))


def _best_size(samples: Sequence[Sample], scorer: Scorer, aim: Aim, delta: float) -> Sample:
    """The sample, of those in order of size, that promises the highest bound.

    A small poison's effect is measured far less well than a large one's, and luck must not pick
    it. So it is taken to be in proportion to the next larger one's, as far as its data allows.
    """
    promises, per_record = [], None
    for sample in reversed(samples):
        with_, without = scorer(sample.with_poison), scorer(sample.without)
        finite = [side[np.isfinite(side)] for side in (with_, without)]
        luck = 0.0
        if min(map(len, finite)):
            effect = finite[0].mean() - finite[1].mean()
            error = np.hypot(*(_spread(side)[1] / np.sqrt(len(side)) for side in finite))
            excess = 0 if per_record is None else effect - per_record * sample.size
            luck, per_record = np.clip(excess, 0, 3 * error) + error, effect / sample.size
        figure = functools.partial(epsilon_from_rates, delta=delta, group_size=sample.size)
        promises.append(_best_threshold(with_ - luck, without, aim, figure)[0])
    # Where no size promises anything, the largest has the best chance.
    return samples[-1 - int(np.argmax(promises))]


def _best_threshold(
    scores_with: np.ndarray,
    scores_without: np.ndarray,
    aim: Aim,
    figure: Callable[[Rates], np.ndarray],
) -> tuple[float, float]:
    """The figure that the counted trials can be expected to reach, and the threshold for it."""
    scores = np.concatenate([scores_with, scores_without])
    finite = np.unique(scores[np.isfinite(scores)])
    if not len(finite):
        finite = np.zeros(1)
    between = np.quantile(finite, np.linspace(0, 1, min(2 * len(finite) - 1, _THRESHOLDS)))
    thresholds = np.unique(
        [*between, *np.linspace(finite[0], finite[-1], _THRESHOLDS), finite[0] - 1]
    )
    hits_with, hits_without = (
        aim.trials * _hit_rates(side, thresholds)
        for side in _equally_wide(scores_with, scores_without)
    )
    expected = figure(Counts(hits_with, aim.trials, hits_without, aim.trials, aim.alpha).rates())
    best = expected.max()
    merit = expected if best > 0 else hits_with - hits_without
    ties = thresholds[merit >= merit.max() - 1e-9]
    return float(best), float(ties[len(ties) // 2])


def _spread(scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Deviations from the mean with outliers capped, and their size. 0 for discrete scores."""
    finite = scores[np.isfinite(scores)]
    if 2 * len(np.unique(finite)) <= len(scores):
        return np.zeros(len(scores)), 0.0
    centre = np.median(finite)
    reach = 6 * np.median(np.abs(finite - centre))
    capped = np.clip(scores, centre - reach, centre + reach)
    return capped - capped.mean(), float(capped.std(ddof=1))


def _equally_wide(*sides: np.ndarray) -> Sequence[np.ndarray]:
    """Widths that differ only by chance are pooled: in the tails, that chance would dominate."""
    deviations, widths = zip(*map(_spread, sides), strict=True)
    if not all(widths) or abs(np.log(widths[0] / widths[1])) > 3 / np.sqrt(min(map(len, sides))):
        return sides
    pooled = np.hypot(*widths) / np.sqrt(2)
    return [s + d * (pooled / w - 1) for s, d, w in zip(sides, deviations, widths, strict=True)]


def _hit_rates(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Smoothed at equal variance: the best threshold lies further out than few trials can see."""
    scores = scores[:5000]
    deviations, width = _spread(scores)
    if not width:
        return (scores > thresholds[:, None]).mean(1)
    centres = scores - (1 - np.sqrt(1 - _SMOOTHING**2)) * deviations
    return special.ndtr((centres - thresholds[:, None]) / (_SMOOTHING * width)).mean(1)
