"""The training that is audited where no `DPConfig` is given."""

# ruff: noqa: RUF009 (`setting` makes a dataclass field)

import dataclasses
import itertools
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

from tfaudit.audits.settings import Settings, several
from tfaudit.errors import SettingError, require_number
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.samplers.base import SAMPLERS
from tfaudit.trials import folders
from tfaudit.trials.identity import Identity, Part, parts_of, setting

DEFAULT_EPSILON = 4.0
Numbers = float | Sequence[float] | None


class Cell(NamedTuple):
    """One audit, alone or in a sweep. `epsilon` is what its noise was calibrated to, if it was."""

    config: DPConfig
    settings: Settings
    epsilon: float | None = None

    def within(self, sweep: pathlib.Path) -> "Cell":
        """In a subfolder, named by what may vary in a sweep. Any other change is refused there."""
        config, init = self.config, self.settings.init
        varies = Identity(parts_of(config), init=Part(init))
        del varies["records"], varies["seed"]
        stem = f"noise{config.noise_multiplier:.4g}-clip{config.l2_norm_clip:g}-{init}"
        folder = folders.find(sweep / stem, [varies])
        return self._replace(settings=dataclasses.replace(self.settings, output_dir=folder))


@dataclasses.dataclass(frozen=True)
class Training:
    """What makes a config once the size of the data is known. Several numbers make several."""

    epochs: int = setting(DPConfig.epochs, "Passes over the data.")
    batch_size: int | None = setting(
        None, f"Expected size. By default {DPConfig.batch_size}, or a quarter of small data."
    )
    learning_rate: float = setting(DPConfig.learning_rate, "The rate of plain SGD.")
    l2_norm_clip: Numbers = setting(DPConfig.l2_norm_clip, "The bound on each example's gradient.")
    noise_multiplier: Numbers = setting(None, "The noise, in clip norms.")
    epsilon: Numbers = setting(
        None, f"Sets the noise to give this ε. By default the claim, or {DEFAULT_EPSILON:g}."
    )
    sampling: str = setting(DPConfig.sampling, f"How batches are drawn: {', '.join(SAMPLERS)}.")

    def unsized(self, settings: Settings) -> list[Cell]:
        """All that can be known, and refused, without the data."""
        noises, epsilons = several(self.noise_multiplier), several(self.epsilon)
        if noises and epsilons:
            raise SettingError("Give noise_multiplier or epsilon, not both.")
        if not noises and not epsilons:
            # Noise for another ε would convict a correct trainer, or flatter a broken one.
            if settings.claimed_epsilon == 0:
                raise SettingError("No noise gives the claimed ε = 0. Set a noise_multiplier.")
            epsilons = [settings.claimed_epsilon or DEFAULT_EPSILON]
        for epsilon in epsilons:
            require_number("epsilon", epsilon)
        size = DPConfig.batch_size if self.batch_size is None else self.batch_size
        rest = size, self.epochs, self.learning_rate, self.sampling
        clips = several(self.l2_norm_clip) or [DPConfig.l2_norm_clip]
        targets: Sequence[float | None] = epsilons or (None,)
        return [
            Cell(DPConfig(clip, noise, *rest), settings, epsilon)
            for noise, epsilon, clip in itertools.product(noises or [1.0], targets, clips)
        ]

    def cells(self, settings: Settings, records: int) -> list[Cell]:
        from tfaudit.mechanism.accounting import calibrate_noise  # Slow to load.

        cells = []
        for cell in self.unsized(settings):
            size = self.batch_size or min(cell.config.batch_size, max(records // 4, 1))
            config = dataclasses.replace(cell.config, batch_size=size, records=records)
            if cell.epsilon:
                config = calibrate_noise(config, cell.epsilon, settings.delta, settings.neighbours)
            cells.append(cell._replace(config=config))
        return cells
