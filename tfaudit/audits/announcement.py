"""What is about to be audited, in three lines."""

import sys
from collections.abc import Iterable, Sequence

from tfaudit.attacks.base import Attack
from tfaudit.audits.preparation import ModelSource
from tfaudit.audits.training import Cell
from tfaudit.data.records import Records
from tfaudit.trials.identity import plain


def announcement(model: ModelSource, data: Records, attack: Attack, cells: Sequence[Cell]) -> str:
    config, settings = cells[0].config, cells[0].settings
    noise = _listed(f"{cell.config.noise_multiplier:.3g}" for cell in cells)
    clip = _listed(f"{cell.config.l2_norm_clip:.3g}" for cell in cells)
    start, access = f"start {_listed(cell.settings.init for cell in cells)}", settings.access
    training = f"{plain(model)} by {plain(settings.trainer) or 'plain SGD'} on cross-entropy"
    if model is None:
        start, access, training = "the trainer's own start", "outputs", str(plain(settings.trainer))
    labels = f", labels from {data.label_column!r}" if data.label_column else ""
    claim = "" if settings.claims_mechanism else ", held to its ε alone"
    text = (
        f"Data      {data.name or 'arrays'}: {len(data.x):,} records of shape {data.x.shape[1:]}, "
        f"{len(data.classes)} classes{labels}\n"
        f"Training  {training}, {config.epochs} epochs, {config.sampling} batches of "
        f"{config.batch_size}, rate {config.learning_rate:g}, clip {clip}, noise {noise}{claim}\n"
        f"Attack    {attack.name}, neighbours {settings.neighbours.name}, {start}, access to "
        f"{access}, α {settings.alpha:g}, δ {settings.delta:g}, seed {settings.seed}\n"
    )
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A file's name may be any bytes.
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _listed(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
