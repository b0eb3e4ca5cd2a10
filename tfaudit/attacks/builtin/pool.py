"""The default attack: ClipBKD's idea along thousands of directions at once."""

import dataclasses
import math

import numpy as np

from tfaudit.attacks import base, quiet
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, ValidRange
from tfaudit.attacks.lottery import Crowd, Lottery, TwinLottery
from tfaudit.errors import SettingError, require_count
from tfaudit.mechanism.config import DPConfig

_RECORDS_SHARE = 5  # At most one record in this many gives way.
# The variance that members add to each other's scores, as a share of the noise's. More members
# show rarer events, and at about this share that gains no more than it blurs.
_INTERFERENCE = 0.13
_BIAS, _HIGHEST_BIAS = 0.0125, 0.1
_MOST_MEMBERS, _MOST_COPIES = 2000, 8
_MOST_VALUES = 2**25  # In all inputs together.
_MOST_OPTIMISED = 384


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
        config, classes, rng = context.config, len(view.classes), context.rng
        spectrum = view.remembered("spectrum", lambda: quiet.Spectrum.of(view.matrix))
        order = rng.permutation(len(view.x))[: len(view.x) // _RECORDS_SHARE]
        crowd = _crowd(config, order, classes, rng) if spectrum.dimensions > 8 else None
        free = order[len(crowd.slots) if crowd else 0 :]
        dimensions, adds = spectrum.dimensions * (classes - 1), context.neighbours.blanks
        # Where no direction is quiet, the batches add to the noise.
        batches = config.batch_size * spectrum.loudness / (classes - 1) / 2
        noise = math.sqrt(config.steps * (config.noise_multiplier**2 + batches)) + 1e-9
        signal = config.sampling_rate * config.steps / noise
        # A faint signal is measured better in a group, though that divides the bound by its size.
        copies = context.size or min(
            max(int(1 / signal / (1 if adds else 2)), 1), _MOST_COPIES, len(free) // 16 or 1
        )
        if view.model is not None:
            dimensions = min(
                dimensions, sum(math.prod(v.shape) for v in view.model.trainable_variables)
            )

        room = len(free) // copies
        if adds:  # A few more slots than members, for the throws that come out high.
            room = math.floor((math.sqrt(room) - 1) ** 2) if room else 0
        if room < (self.count or 1):
            raise SettingError(
                f"A fifth of the {len(view.x):,} records has room for {room:,} canaries. "
                + ("Ask for fewer." if room else "Use more records, or --attack=clipbkd.")
            )
        suited = _INTERFERENCE * dimensions / (copies * config.ideal_signal) ** 2
        members = self.count or max(round(min(suited, room, _MOST_MEMBERS)), 1)
        most = self._most_inputs(view, config)
        common = {"classes": classes, "dimensions": dimensions, "crowd": crowd}
        if adds:
            count = min(math.ceil(members / _BIAS / classes), most)
            if not self.count:
                members = max(min(members, int(count * classes * _HIGHEST_BIAS)), 1)
            count = max(count, math.ceil(4 * members / classes))
            slots = free[: math.ceil((math.sqrt(members) + 1) ** 2) * copies].reshape(-1, copies)
            inputs = self._inputs(view, config, spectrum, count, mirrored=False)
            return Lottery(
                inputs,
                slots=slots,
                members=members,
                gain=copies,
                candidates=np.arange(count * classes),
                **common,
            )

        members = self.count or min(members, most // 2)
        labels, rows = rng.integers(classes, size=members), np.arange(members)
        # Two labels pull opposite ways only if there is no third. An input and its negative do.
        mirrored = not (context.neighbours.flips or classes == 2 or view.split or self.valid_range)
        others = (rows + members, labels) if mirrored else (rows, _other(labels, classes, rng))
        twins = np.stack([rows * classes + labels, others[0] * classes + others[1]], 1)
        return TwinLottery(
            self._inputs(view, config, spectrum, members, mirrored),
            slots=free[: members * copies].reshape(-1, copies),
            members=members,
            gain=2 * copies,
            candidates=twins.ravel(),
            **common,
        )

    def _most_inputs(self, view: AttackerView, config: DPConfig) -> int:
        """Scoring must stay far cheaper than training, whose steps cost three forward passes."""
        most = min(_MOST_VALUES // view.x[0].size, max(config.steps * config.batch_size // 8, 256))
        return max(min(most, _MOST_OPTIMISED) if view.split else most, 8)

    def _inputs(
        self,
        view: AttackerView,
        config: DPConfig,
        spectrum: quiet.Spectrum,
        count: int,
        mirrored: bool,
    ) -> np.ndarray:
        """This many, then their negatives if `mirrored`, and then the crowd's."""
        rng = np.random.default_rng(0)
        norm = quiet.suitable_norm(view, config, spectrum.draw(64, rng))

        def make() -> np.ndarray:
            wanted = spectrum.draw(count + 1, rng) * np.float32(norm)
            if mirrored:
                wanted = np.concatenate([wanted[:-1], -wanted[:-1], wanted[-1:]])
            if view.split:
                return view.split.reach(wanted, view.x, self.valid_range)
            return quiet.valid_inputs(wanted, self.valid_range).reshape(-1, *view.x.shape[1:])

        return view.remembered((self, count, norm, mirrored), make)


def _other(labels: np.ndarray, classes: int, rng: np.random.Generator) -> np.ndarray:
    return (labels + rng.integers(1, classes, size=np.shape(labels))) % classes


def _crowd(
    config: DPConfig, slots: np.ndarray, classes: int, rng: np.random.Generator
) -> Crowd | None:
    """One whose sampling would about double the noise. None if that needs too many slots."""
    variance = config.sampling_rate * (1 - config.sampling_rate)
    if not (config.sampler.independent and variance and config.noise_multiplier):
        return None
    wanted = 1.2 * config.noise_multiplier**2 / variance
    joining = math.ceil(1.3 / config.ideal_signal)
    size = min(max(round(wanted), 4 * joining), (len(slots) // 2 - joining) // 2)
    if size < max(wanted / 4, joining):
        return None
    label = rng.integers(classes)
    return Crowd(slots[: 2 * size + joining], size, (int(label), int(_other(label, classes, rng))))
