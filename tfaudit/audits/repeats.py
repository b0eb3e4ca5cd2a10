"""Tells trials that share their randomness from trials that agree by chance.

A generator that is copied into every worker, or seeded from the clock, gives several trials the
same model, and they are worth one. A trainer with no noise, or with few possible outputs, also
gives the same model twice, and its trials are independent all the same.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from scipy import special

from tfaudit.trials.store import Trial

_UNLIKELY = 1e-4  # To take chance for shared randomness costs strength, never soundness.


def independent(
    sides: Sequence[Sequence[Trial]], earlier: Sequence[Trial], workers: int
) -> list[np.ndarray]:
    """For each side, which of its trials count. `earlier` are those that choices were made on."""
    models, seen = [list(map(_model, side)) for side in sides], set(map(_model, earlier))
    if _by_chance(models, seen, workers):
        return [np.ones(len(side), bool) for side in models]
    return [_first_time(side, set(seen)) for side in models]


def _model(trial: Trial) -> Hashable:
    if np.isnan(trial.numbers).any():  # All such models look alike, and each is evidence.
        return object()
    return trial.numbers.tobytes() if trial.digest is None else trial.digest


def _by_chance(sides: list[list[Hashable]], earlier: Collection[Hashable], workers: int) -> bool:
    """Whether the repeats are those of independent draws from few models.

    Then one model comes up more often than there are workers to copy it, and a trial equals the
    next one about as often as it equals any other.
    """
    counts = [collections.Counter(side) for side in sides]
    if all(len(count) == 1 for count in counts) and any(side[0] in earlier for side in sides):
        return True
    pairs = sum(len(side) - 1 for side in sides)
    equal = sum(a == b for side in sides for a, b in itertools.pairwise(side))
    if not equal or max(max(count.values()) for count in counts) <= workers:
        return False
    expected = sum(n * (n - 1) / count.total() for count in counts for n in count.values())
    chance = min(expected / pairs, 1)
    tails = special.bdtr(equal, pairs, chance), special.bdtrc(equal - 1, pairs, chance)
    return bool(min(tails) > _UNLIKELY)


def _first_time(models: list[Hashable], seen: set[Hashable]) -> np.ndarray:
    first = np.zeros(len(models), bool)
    for at, model in enumerate(models):
        first[at] = model not in seen
        seen.add(model)
    return first
