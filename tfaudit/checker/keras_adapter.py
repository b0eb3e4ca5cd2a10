"""Trains Keras probe models through a user's trainer. This code also runs in its environment."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from tfaudit.checker.base_adapter import ProbeJob, WeightChanges
from tfaudit.errors import TrainerError
from tfaudit.trials.backends import user
from tfaudit.trials.backends.keras_state import default_settings
from tfaudit.trials.backends.seeding import Seeder
from tfaudit.trials.backends.trainer_loss import per_example_loss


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


class KerasAdapter:
    """Answers a `ProbeJob` for `train(model, loss, x, y, config)`."""

    def __init__(self, trainer: Callable[..., object]) -> None:
        self._trainer = user.load_trainer(trainer, user.KERAS_FORM)
        self._loss = per_example_loss(_loss)
        self._seeder = Seeder()

    def __call__(self, job: ProbeJob) -> WeightChanges:
        model = _build(job.model, job.x.shape[1:])
        self._loss.compiled_mean = job.compiled_mean
        groups = list(model.trainable_weights), list(model.non_trainable_weights)
        before = [[weight.numpy() for weight in group] for group in groups]
        x, y = job.x.copy(), job.y.copy()
        try:
            with self._seeder.fresh(job.config, np.random.default_rng(job.entropy)) as config:
                user.train_in_place(self._trainer, model, self._loss, x, y, config)
        except TrainerError:
            raise
        except Exception:
            return WeightChanges([], [], traceback.format_exc())
        trainable, non_trainable = (
            [(weight.numpy().astype(float) - start).ravel() for weight, start in zip(*pair)]
            for pair in zip(groups, before)
        )
        if not self._loss.was_called and any(weight.any() for weight in trainable):
            raise TrainerError(
                "The trainer never called the loss that it was given. Probes bring their own: "
                "take each example's gradient of loss(labels, outputs)."
            )
        return WeightChanges(trainable, non_trainable)
