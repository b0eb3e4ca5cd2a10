"""Checks that the blanks which stand for absent records add nothing in a user's trainer.

They do only if all of a record's gradient comes from the loss that the trainer is given. If not,
the two sides differ by a replaced record, and the trainer would be blamed for that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.errors import TrainerError
from tfaudit.mechanism.config import DPConfig
from tfaudit.tasks.base import Task
from tfaudit.trials.backends.trainer_loss import per_example_loss

if TYPE_CHECKING:
    import keras

LABEL = -1
CONTRACT = (
    "Under neighbours=add, an absent record is a row of zeros with the label -1, for which the "
    "given loss is 0. Take each example's gradient of that loss alone, with its label unchanged; "
    "or use neighbours=replace, and state any claim as the replace-one ε."
)
_TINY = 1e-12  # Far below Adam's epsilon, so that it does not blow such gradients up.


def masked_loss(task: Task) -> keras.losses.Loss:
    """The task's loss, but 0 for a blank. A trainer takes no mask, so the label stands for one."""
    import tensorflow as tf

    def loss(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        present = tf.reshape(labels != LABEL, [-1])
        values = task.loss(tf.maximum(labels, 0), outputs)
        return values * tf.cast(present, values.dtype)

    return per_example_loss(loss)


def effect_of_blanks(
    train: Callable[[DPConfig], np.ndarray], config: DPConfig, uses_loss: bool
) -> str | None:
    """Gives "moves", "NaN" or None. `train` tells how weights change on nothing but blanks."""
    for multiplier in (_TINY, config.noise_multiplier):
        try:
            return _effect(
                train, dataclasses.replace(config, noise_multiplier=multiplier, epochs=1), uses_loss
            )
        except TrainerError:
            raise
        except Exception:  # Its own accountant may refuse a faint noise.
            continue
    return None  # It has trained on some blanks, and fails on only blanks: it filters them out.


def _effect(
    train: Callable[[DPConfig], np.ndarray], config: DPConfig, uses_loss: bool
) -> str | None:
    moved = train(config)
    if not np.isfinite(moved).all():
        return "NaN"
    rounding = 1e-6
    if np.abs(moved).max() <= rounding:
        return None
    # Weight decay moves weights too. It is all that remains of a run with the same noise, and a
    # clip norm that lets no gradient through.
    muted = dataclasses.replace(
        config,
        l2_norm_clip=config.l2_norm_clip * _TINY,
        noise_multiplier=config.noise_multiplier / _TINY,
    )
    expected, again = (train(muted), train(muted)) if uses_loss else (0.0, 0.0)
    noise = max(np.abs(moved - train(config)).max(), np.abs(expected - again).max())
    return "moves" if np.abs(moved - expected).max() > 8 * noise + rounding else None
