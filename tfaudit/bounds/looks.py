"""How α is shared among several looks at the same trials."""

import bisect
from typing import NamedTuple

from tfaudit.bounds.lower import Counts

_SMALLEST_LOOK = 20


class Look(NamedTuple):
    """The bound is computed once each side has this many trials, at this level."""

    trials: int
    alpha: float

    def ceiling(self, delta: float, group_size: int) -> float:
        """What a test that never errs would prove."""
        return Counts(self.trials, self.trials, 0, self.trials, self.alpha).epsilon(
            delta, group_size
        )


def plan_looks(
    trials: int, alpha: float, *, may_stop: bool, earlier_requests: int = 0
) -> list[Look]:
    """The looks of one request for trials. All requests together err with probability ≤ α.

    A look rests on two independent intervals at α/2, so it errs with probability at most
    α - α²/4. That leaves α²/4 for the case that more trials are asked for later.
    """
    spare = alpha**2 / 4
    budget = spare / 2**earlier_requests if earlier_requests else alpha - spare
    sizes = [trials * 3 // 4, *(trials >> halvings for halvings in range(1, trials.bit_length()))]
    early = sorted(size for size in sizes if size >= _SMALLEST_LOOK) if may_stop else []
    if not early:
        return [Look(trials, budget if earlier_requests else alpha)]
    return [*(Look(size, budget / 2 / len(early)) for size in early), Look(trials, budget / 2)]


def trials_to_refute(epsilon: float, alpha: float, delta: float, group_size: int = 1) -> int | None:
    """The fewest trials a side with which a perfect test exceeds ε; None if over 10¹²."""
    counts = range(1, 10**12)
    index = bisect.bisect(counts, epsilon, key=lambda n: Look(n, alpha).ceiling(delta, group_size))
    return counts[index] if index < len(counts) else None
