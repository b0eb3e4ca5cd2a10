"""Tells trials that share their randomness from trials that agree by chance.

A generator that is copied into every worker, or seeded from the clock, gives several trials the
same model, and they are worth one. A trainer with no noise, or with few possible outputs, also
gives the same model twice, and its trials are independent all the same.
"""

import collections
import itertools
import time
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
from scipy import special

from tfaudit.trials.runner import Request, TrialRunner
from tfaudit.trials.store import Trial

_UNLIKELY = 1e-4  # To take chance for shared randomness costs strength, never soundness.
_FEWEST_TO_TELL = 32


class Repeats:
    """Watches the sides of an audit. `earlier` are the trials that choices were made on."""

    def __init__(self, sides: int, earlier: Iterable[Trial], workers: int) -> None:
        self._earlier, self._workers = set(map(_model, earlier)), workers
        self._sides: list[list[Hashable]] = [[] for _ in range(sides)]
        self._seen = [set(self._earlier) for _ in range(sides)]
        self._by_chance, self._judged_at = False, 0.0

    def count_in(self, trials: Sequence[Trial]) -> int:
        """How many of a round's trials repeat an earlier one, and not by chance."""
        repeated = 0
        for model, side, seen in zip(map(_model, trials), self._sides, self._seen, strict=True):
            repeated += model in seen
            side.append(model)
            seen.add(model)
        if repeated and (rounds := len(self._sides[0])) > 1.05 * self._judged_at:
            self._by_chance = _by_chance(self._sides, self._earlier, self._workers)
            self._judged_at = rounds
        return 0 if self._by_chance else repeated


def distinct_models(runner: TrialRunner, request: Request, deadline: float) -> int:
    """Among some trials of one arm, at least three.

    A fixed seed gives one. A seed from the clock looks the same within a second, so then the last
    trial waits.
    """
    name = request.arm.name
    runner.observe([request._replace(trials=request.trials - 1)], deadline)
    if len(set(map(_model, runner.store.trials(name, request.trials - 1).values()))) == 1:
        time.sleep(1)
    runner.observe([request], deadline)
    return len(set(map(_model, runner.store.trials(name, request.trials).values())))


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
    # Models that ended in NaN are all alike here.
    alike = (len({type(model) is object or model for model in side}) == 1 for side in sides)
    if all(alike) and any(side[0] in earlier for side in sides):
        return True
    if len(sides[0]) < _FEWEST_TO_TELL:
        return False
    pairs = sum(len(side) - 1 for side in sides)
    equal = sum(a == b for side in sides for a, b in itertools.pairwise(side))
    if not equal or max(max(count.values()) for count in counts) <= workers:
        return False
    expected = sum(n * (n - 1) / count.total() for count in counts for n in count.values())
    chance = min(expected / pairs, 1)
    tails = special.bdtr(equal, pairs, chance), special.bdtrc(equal - 1, pairs, chance)
    return bool(min(tails) > _UNLIKELY)
