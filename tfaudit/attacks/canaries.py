"""What an attack plans for one run: canaries, each of which a fair coin includes or leaves out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Observation, Query


class CanarySet(NamedTuple):
    """Canaries, planned before any coin is thrown.

    Attributes:
        include: from the coins to the changed records and the gradient canaries' pushes.
        score: one number for each canary; higher means "included".
        runs: how many models are trained, each with coins of its own.
        guesses_all: whether every score above 0 is a guess of "included".
        own_noise: whether each coin is sure to pass through Gaussian noise of its own.
    """

    size: int
    include: Callable[[np.ndarray], tuple[Change, np.ndarray | None]]
    query: Query
    score: Callable[[Observation], np.ndarray]
    runs: int = 1
    guesses_all: bool = False
    own_noise: bool = False
