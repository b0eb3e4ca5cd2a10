"""The description of one DP-SGD run."""

from __future__ import annotations

import dataclasses
import math

from tfaudit.errors import SettingError, require_count, require_number
from tfaudit.mechanism.samplers.base import Sampler, sampler_named

MAX_GROUP_SIZE = 10_000


@dataclasses.dataclass(frozen=True)
class DPConfig:
    """One frozen value that drives sampling, noise and accounting.

    Attributes:
        l2_norm_clip: the bound C on each example's gradient, over all variables together.
        noise_multiplier: the noise on the clipped sum has standard deviation this times C.
        batch_size: the expected batch size, and the divisor of every step.
        epochs: an epoch is ceil(records / batch_size) steps.
        learning_rate: the rate of plain SGD.
        sampling: "poisson" or "shuffle".
        records: the size of the data set, taken as public. An audit fills it in.
        seed: an audit gives each trial its own, for trainers that want to be repeatable.
    """

    l2_norm_clip: float = 1.0
    noise_multiplier: float = 1.1
    batch_size: int = 250
    epochs: int = 24
    learning_rate: float = 0.15
    sampling: str = "poisson"
    records: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("l2_norm_clip", self.l2_norm_clip)
        require_number("noise_multiplier", self.noise_multiplier, zero=True)
        require_count("batch_size", self.batch_size)
        require_count("epochs", self.epochs)
        require_number("learning_rate", self.learning_rate)
        sampler_named(self.sampling)
        if self.records is not None:
            require_count("records", self.records)
            if self.batch_size > self.records:
                raise SettingError(
                    f"batch_size {self.batch_size} is larger than the {self.records} records."
                )

    def for_records(self, records: int) -> DPConfig:
        """This run on a data set of the given size."""
        return dataclasses.replace(self, records=records)

    @property
    def size(self) -> int:
        """`records`, which must be set."""
        if self.records is None:
            raise SettingError("The size of the data is not known: use config.for_records(n).")
        return self.records

    @property
    def sampler(self) -> Sampler:
        return sampler_named(self.sampling)

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.size

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    @property
    def steps(self) -> int:
        return int(self.epochs) * self.steps_per_epoch

    @property
    def ideal_signal(self) -> float:
        """By how many deviations of the noise one record can move the final model."""
        noise = self.noise_multiplier * math.sqrt(self.steps)
        return self.sampling_rate * self.steps / max(noise, 1e-9)
