"""What every sampler must say: its batches, what they spend, and its words."""

from __future__ import annotations

import abc
import math
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from tfaudit.errors import SettingError, require_choice

if TYPE_CHECKING:
    from tfaudit.mechanism.config import DPConfig

SAMPLERS: dict[str, type[Sampler]] = {}


class Spend(NamedTuple):
    """A Gaussian mechanism on a Poisson sample of this rate, repeated. A rate of 1 samples none."""

    rate: float
    noise_multiplier: float
    repeats: int


class Schedule(NamedTuple):
    """Step t uses the records `rows[offsets[t]:offsets[t + 1]]`."""

    rows: np.ndarray
    offsets: np.ndarray


class Sampler(abc.ABC):
    """A law of batches. A subclass with a name is registered, and nothing is accounted by default.

    Attributes:
        name: as in `DPConfig.sampling`.
        adjective: as in "Poisson batches".
        fixed_size: whether a record's place matters, so that one can only be blanked, not added.
        independent: whether each record joins each step by a coin of its own. Groups of records
            then have an exact curve, and an audit can test the sampler.
    """

    name: ClassVar[str]
    adjective: ClassVar[str]
    fixed_size: ClassVar[bool]
    independent: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        if "draw" in vars(cls) and "spend" not in vars(cls):
            raise SettingError(f"{cls.__name__} draws its own batches, so it must define spend.")
        if SAMPLERS.get(cls.name, cls).__qualname__ != cls.__qualname__:
            raise SettingError(f"There is a sampler named {cls.name!r} already.")
        SAMPLERS[cls.name] = cls

    @abc.abstractmethod
    def draw(self, config: DPConfig, rng: np.random.Generator) -> Schedule:
        """The batches of a whole run."""

    @abc.abstractmethod
    def spend(self, config: DPConfig, steps: int) -> Spend:
        """What the first steps of a run are sure not to exceed, at the config's own noise."""

    @abc.abstractmethod
    def round_length(self, config: DPConfig) -> int:
        """A record joins at most one step of each round, and rounds are drawn independently."""

    def usual_limit(self, config: DPConfig) -> int:
        """A size that nearly all batches stay within. Larger ones only cost time."""
        return config.batch_size


def sampler_named(name: str) -> Sampler:
    require_choice("sampling", name, SAMPLERS)
    return SAMPLERS[name]()


def most_uses(config: DPConfig) -> int:
    """More than the records that all batches of a run will hold, but for a rare draw."""
    uses = config.steps * config.batch_size
    return uses + 8 * math.isqrt(uses) + 8
