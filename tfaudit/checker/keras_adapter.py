"""Runs probe models through a user's trainer. This code also runs in its environment.

Every probe model is linear in its weights and its loss is minus the label times its summed
output. So a record's gradient is known and constant, and the final weights are the sum of all
that the trainer did.
"""

from __future__ import annotations

import traceback
from typing import Any, NamedTuple

import numpy as np

from tfaudit.errors import TrainerError
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.backends import user
from tfaudit.trials.backends.keras_state import default_settings
from tfaudit.trials.backends.seeding import Seeder
from tfaudit.trials.backends.trainer_loss import per_example_loss


class ProbeJob(NamedTuple):
    model: str
    x: np.ndarray
    y: np.ndarray
    config: DPConfig
    entropy: tuple[int, ...]
    compiled_mean: bool = False


class Moved(NamedTuple):
    """How each weight changed, or the traceback with which the trainer refused."""

    trainable: list[np.ndarray]
    other: list[np.ndarray]
    refusal: str | None = None


@default_settings()  # Rounding in half precision would be read as the trainer's doing.
def _build(kind: str, shape: tuple[int, ...]) -> Any:
    import keras

    layers = keras.layers

    def dense(units: int = 1, **options: Any) -> Any:
        return layers.Dense(units, **{"use_bias": False, "kernel_initializer": "zeros", **options})

    def halves(x: Any) -> Any:
        return layers.Add()([dense()(x[:, : shape[0] // 2]), dense()(x[:, shape[0] // 2 :])])

    def shared(x: Any) -> Any:
        layer = dense()
        return layers.Add()([layer(x[:, use]) for use in range(shape[0])])

    # Like all others its weights start at 0, where no weight decay moves them.
    penalized = {"activity_regularizer": keras.regularizers.L1(1.0), "activation": "softplus"}
    kinds = {
        "linear": lambda x: dense()(x),
        "halves": halves,
        "wide": lambda x: layers.Add()([dense(200)(x), dense(200, use_bias=True)(x)]),
        "bias": lambda x: dense(use_bias=True)(x),
        "shared": shared,
        "convolution": lambda x: layers.Conv1D(1, 2, use_bias=False, kernel_initializer="zeros")(x),
        "embedding": lambda x: layers.Embedding(50, 4, embeddings_initializer="zeros")(x),
        "batch_norm": lambda x: dense()(layers.BatchNormalization()(x)),
        "regularized": lambda x: dense(**penalized)(x),
    }
    inputs = keras.Input(shape)
    outputs = kinds[kind](inputs)
    return keras.Model(inputs, layers.Flatten()(outputs) if len(outputs.shape) > 2 else outputs)


def _loss(labels: Any, outputs: Any) -> Any:
    import tensorflow as tf

    return -tf.reshape(tf.cast(labels, outputs.dtype), [-1]) * tf.reduce_sum(outputs, axis=-1)


class Prober:
    def __init__(self, trainer: Any) -> None:
        self._trainer = user.load_trainer(trainer, user.KERAS_FORM)
        self._loss = per_example_loss(_loss)
        self._seeder = Seeder()

    def __call__(self, job: ProbeJob) -> Moved:
        model = _build(job.model, job.x.shape[1:])
        self._loss.compiled_mean = job.compiled_mean
        groups = list(model.trainable_weights), list(model.non_trainable_weights)
        before = [[weight.numpy() for weight in group] for group in groups]
        try:
            with self._seeder.fresh(job.config, np.random.default_rng(job.entropy)) as config:
                user.train_in_place(
                    self._trainer, model, self._loss, job.x.copy(), job.y.copy(), config
                )
        except TrainerError:
            raise
        except Exception:
            return Moved([], [], traceback.format_exc())
        trainable, other = (
            [(weight.numpy().astype(float) - start).ravel() for weight, start in zip(*pair)]
            for pair in zip(groups, before)
        )
        if not self._loss.was_called and any(weight.any() for weight in trainable):
            raise TrainerError(
                "The trainer never called the loss that it was given. Probes bring their own: "
                "take each example's gradient of loss(labels, outputs)."
            )
        return Moved(trainable, other)
