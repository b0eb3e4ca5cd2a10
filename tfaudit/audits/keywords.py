"""The keywords of `audit` and `sweep`, as an editor sees them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypedDict, TypeVar

import numpy as np

from tfaudit.audits.settings import Folder, Settings, Trainer
from tfaudit.audits.training import Numbers, Training

_Group = TypeVar("_Group", Settings, Training)


class Keywords(TypedDict, total=False):
    """The fields of `Training` and `Settings`, which hold each one's default and meaning."""

    epochs: int
    batch_size: int | None
    learning_rate: float
    l2_norm_clip: Numbers
    noise_multiplier: Numbers
    epsilon: Numbers
    sampling: str
    init: str
    init_scale: float
    neighbours: str
    access: str
    poison_size: int | Sequence[int] | None
    trials: int | None
    calibration_trials: int | None
    alpha: float
    delta: float
    claimed_epsilon: float | None
    claims: str
    time_budget: float | None
    stop_early: bool
    seed: int
    trainer: Trainer | str | None
    python: str | None
    workers: int | None
    trial_timeout: float | None
    ray_address: str | None
    output_dir: Folder
    include_records: bool
    reuse: bool | None


def take(group: type[_Group], keywords: Mapping[str, object]) -> _Group:
    """From those keywords that are its fields. It checks their values."""
    given = {f.name: keywords[f.name] for f in dataclasses.fields(group) if f.name in keywords}
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    return group(**plain)  # type: ignore[arg-type]
