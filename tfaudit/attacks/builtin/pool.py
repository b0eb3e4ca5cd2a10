"""The default attack: ClipBKD's idea along thousands of directions at once."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from tfaudit.attacks import base, quiet
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, ValidRange
from tfaudit.attacks.lottery import Crowd, Lottery, TwinLottery
from tfaudit.errors import SettingError, require_count
from tfaudit.mechanism.config import DPConfig

_RECORDS_SHARE = 5  # At most one record in this many gives way.
# The variance that members add to each other's scores, as a share of the noise's. More members
# show rarer events, and at about this share that gains no more than it blurs.
_INTERFERENCE = 0.08
_CANDIDATES_PER_MEMBER = 120
_MOST_MEMBERS, _MOST_COPIES = 2000, 8
_MOST_VALUES = 2**25  # In all inputs together.
_MOST_OPTIMISED = 384  # Inputs that have to be found through frozen layers.


class _Size(NamedTuple):
    """How many members suit a model, as how many copies each, and how many inputs it affords."""

    members: int
    copies: int
    most_inputs: int
    dimensions: float
    blur: float


@dataclasses.dataclass(frozen=True)
class CanaryPool(Attack):
    """Candidates are random inputs in the data's quiet directions, each under every label. Every
    model gets a few of them, by fresh coins, and is tested for all.

    Attributes:
        count: how many join a model on average. By default as many as suit the data and the model.
        valid_range: (low, high) that every value of a candidate stays within.
    """

    name, design = "pool", "pool"
    count: int | None = None
    valid_range: ValidRange = None

    def __post_init__(self) -> None:
        if self.count is not None:
            require_count("The number of canaries", self.count, most=_MOST_MEMBERS)
        object.__setattr__(self, "valid_range", base.checked_range(self.valid_range))

    def plan(self, view: AttackerView, context: AttackContext) -> Lottery:
        view.require_continuous_inputs()
        classes, rng, space = len(view.classes), context.rng, quiet.Space.of(view)
        slots = rng.permutation(len(view.x))[: len(view.x) // _RECORDS_SHARE]
        crowd = None
        if space.spectrum.spares_a_direction:
            crowd = _crowd(context.config, slots, rng.choice(classes, 2, replace=False))
        slots = slots[len(crowd.slots) if crowd else 0 :]
        members, copies, most, dimensions, blur = self._size(view, context, len(slots))

        if context.neighbours.blanks:
            count = min(math.ceil(members * _CANDIDATES_PER_MEMBER / classes), most)
            count = max(count, math.ceil(4 * members / classes))
            # A few more slots than members, for the throws that come out high.
            kind, room, gain = Lottery, math.ceil((math.sqrt(members) + 1) ** 2), copies
            candidates, mirrored = np.arange(count * classes), False
        else:
            kind, count, room, gain = TwinLottery, members, members, 2 * copies
            # Two labels pull opposite ways only if there is no third. An input and its negative do.
            mirrored = not (context.neighbours.flips or space.frozen or self.valid_range)
            firsts, labels = np.arange(count) * classes, rng.integers(classes, size=count)
            others = (labels + rng.integers(1, classes, size=count)) % classes
            twins = firsts + labels, firsts + (count * classes + labels if mirrored else others)
            candidates = np.stack(twins, 1).ravel()
        inputs, length = space.inputs(context.config, count, mirrored, self.valid_range)
        slots = slots[: room * copies].reshape(room, copies)
        return kind(
            inputs, classes, candidates, slots, members, dimensions, gain, crowd, length, blur
        )

    def _size(self, view: AttackerView, context: AttackContext, slots: int) -> _Size:
        config, space, adds = context.config, quiet.Space.of(view), context.neighbours.blanks
        spectrum, labels = space.spectrum, len(view.classes) - 1
        dimensions = spectrum.dimensions * labels
        if view.model is not None:
            weights = sum(math.prod(v.shape) for v in view.model.trainable_variables)
            dimensions = min(dimensions, weights)
        # Members must not drown what the claim allows, which is more than they show if it gets
        # no credit for sampling.
        rate, noise, repeats = config.sampler.spend(config, config.steps)
        noise = max(noise, 1e-9)
        allowed = rate * math.sqrt(repeats) / noise
        # Where no direction is quiet, the batches add to the noise.
        batches = math.sqrt(config.batch_size * spectrum.loudness / labels / 2)
        signal = allowed * noise / math.hypot(noise, batches)
        # A faint signal is measured better in a group, though that divides the bound by its size.
        group = min(int(1 / signal / (1 if adds else 2)), _MOST_COPIES, slots // 16)
        copies = context.size or (1 if self.count else max(group, 1))

        room = slots // copies
        room = math.floor(max(math.sqrt(room) - 1, 0) ** 2) if adds else room
        if room < (self.count or 1):
            raise SettingError(
                f"A fifth of the {len(view.x):,} records has room for {room:,} canaries. "
                + ("Ask for fewer." if room else "Use more records, or --attack=clipbkd.")
            )
        # Scoring must stay far cheaper than training, which takes three passes for each record.
        most = min(_MOST_VALUES // view.x[0].size, max(config.steps * config.batch_size // 8, 256))
        most = max(min(most, _MOST_OPTIMISED) if space.frozen else most, 8)
        suited = _INTERFERENCE * dimensions / (copies * allowed) ** 2
        affordable = most * len(view.classes) // 10 if adds else most // 2
        members = self.count or max(round(min(suited, room, affordable, _MOST_MEMBERS)), 1)
        others = members * (copies * config.ideal_signal) ** 2 / dimensions
        return _Size(members, copies, most, dimensions, math.sqrt(others + (batches / noise) ** 2))


def _crowd(config: DPConfig, slots: np.ndarray, labels: np.ndarray) -> Crowd | None:
    """One whose sampling more than doubles the noise. None if that needs too many slots."""
    variance = config.sampling_rate * (1 - config.sampling_rate)
    if not (config.sampler.independent and variance and config.noise_multiplier):
        return None
    wanted = 2.2 * config.noise_multiplier**2 / variance
    joining = math.ceil(2 / config.ideal_signal)
    size = min(max(round(wanted), 4 * joining), (len(slots) // 2 - joining) // 2)
    if size < max(wanted / 6, joining):
        return None
    return Crowd(slots[: 2 * size + joining], size, tuple(labels.tolist()))
