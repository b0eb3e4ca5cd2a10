"""Runs the epochs of one call of `fit`, and charges them to the ledger."""

import time

import keras
import numpy as np
import tensorflow as tf

from tfaudit.bounds import upper
from tfaudit.config import DPConfig
from tfaudit.dp import noise
from tfaudit.dp.examples import Examples
from tfaudit.dp.ledger import Ledger
from tfaudit.dp.sampling import draw_schedule
from tfaudit.dp.step import Mechanism
from tfaudit.dp.training import Training, on_device

_STRETCH_SECONDS = 0.2  # Steps run in stretches about this long, unless a callback wants each one.
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class Run:
    """One call of `fit`: its data on the device, its randomness, and its row in the ledger."""

    def __init__(
        self,
        private: keras.Model,
        training: Training,
        ledger: Ledger,
        examples: Examples,
        epoch: DPConfig,
        steps: int,
        chunk_size: int | None,
    ) -> None:
        self._private, self._ledger, self._config, self._steps = private, ledger, epoch, steps
        # Zeros, so that no layer can build itself from a real record.
        blank = examples.map(lambda part: np.zeros_like(part[:1]))
        with private.distribute_strategy.scope():
            if not private.built:
                private(blank.x)
            private.optimizer.build(private.trainable_variables)
            self._program = training.program(blank, epoch, chunk_size)
        self._data = on_device(examples)
        numbers = epoch.l2_norm_clip, epoch.noise_multiplier, epoch.batch_size
        self._mechanism = Mechanism(*tf.unstack(np.array(numbers, np.float32)))
        self._rng = private.optimizer.randomness.generator(1 + len(ledger.rows()))
        self._tag, self._repeats, self._stretch = ledger.new_tag(), 0, 1

    def epoch(self, callbacks: keras.callbacks.CallbackList, delta: float) -> float:
        """Trains for one epoch, and returns the ε spent by then."""
        private, ledger = self._private, self._ledger
        schedule = tf.nest.map_structure(tf.constant, draw_schedule(self._config, self._rng))
        secret = tf.constant(noise.draw_secret(self._rng))
        stepwise = any(map(_wants_each_step, callbacks.callbacks))
        # The progress bar shows where this epoch will end: accounting after each step is slow.
        whole = upper.spend_of(self._config, self._steps)
        at_end = upper.epsilon_spent([*ledger.spends(), whole], delta)
        first, before = 0, self._repeats
        while first < self._steps and not private.stop_training:
            last = min(
                first + (private.steps_per_execution if stepwise else self._stretch), self._steps
            )
            callbacks.on_train_batch_begin(first)
            if not self._repeats:  # No steps: a model that is refused while tracing spends nothing.
                self._program(
                    self._data, schedule, np.int32(0), np.int32(0), self._mechanism, secret
                )
            # Charged first, so that an interruption can never leave a step unpaid.
            self._repeats = before + upper.spend_of(self._config, last).repeats
            ledger.charge(self._tag, whole._replace(repeats=self._repeats))
            began = time.perf_counter()
            self._program(
                self._data, schedule, np.int32(first), np.int32(last), self._mechanism, secret
            )
            pace = (time.perf_counter() - began) / (last - first)
            self._stretch = max(min(int(_STRETCH_SECONDS / pace), 16 * self._stretch), 1)
            callbacks.on_train_batch_end(last - 1, {"epsilon": at_end})
            first = last
        return at_end if first == self._steps else private.epsilon(delta)


def _wants_each_step(callback: keras.callbacks.Callback) -> bool:
    if (
        isinstance(callback, keras.callbacks.ProgbarLogger)
        or getattr(callback, "save_freq", None) == "epoch"
    ):
        return False
    default = keras.callbacks.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(default, hook)
        for hook in _BATCH_HOOKS
    )
