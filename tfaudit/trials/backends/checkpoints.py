"""Reads a pool's candidates from the weights after every step. Keras 3 only, as `fit` is."""

import math

import numpy as np
import tensorflow as tf

from tfaudit.dp import devices
from tfaudit.dp.step import Tensors
from tfaudit.errors import SettingError
from tfaudit.tasks.base import Task
from tfaudit.trials import likelihood
from tfaudit.trials.backends.observer import Observer
from tfaudit.trials.jobs import Arm, Observation

_FLOATS_HELD = 2**26
_FLOATS_AT_ONCE = 2**21  # A reel that stays in a CPU's cache.
_ACTIVATIONS_AT_ONCE = 2**27
_FEWEST_FOLLOWED, _MOST_FOLLOWED = 32, 1024
MOST_WEIGHTS = _FLOATS_HELD // (2 * likelihood.FEWEST_STEPS)


class Replay:
    """Runs inputs through a *reel*: the trainable weights after several steps, each stacked."""

    def __init__(self, observer: Observer, task: Task) -> None:
        self.observer, self._task, model = observer, task, observer.model
        self.weights = sum(math.prod(variable.shape) for variable in model.trainable_variables)
        if self.weights > MOST_WEIGHTS:
            raise SettingError(
                f"access=checkpoints takes at most {MOST_WEIGHTS:,} trainable weights, and the "
                f"model has {self.weights:,}. Freeze some layers, or use access=weights."
            )
        self.reel_length = int(np.clip(_FLOATS_AT_ONCE // self.weights, 1, 256))
        one = tf.gather(observer.candidates, [0])
        self._survey = devices.survey(model, lambda x: model(x, training=False), one)
        self._read = tf.function(self._read_reel, autograph=False)

    def logits(self, reels: list[Tensors], rows: np.ndarray) -> np.ndarray:
        """Of those rows of the candidates: [step, class, input]."""
        inputs = tf.gather(self.observer.candidates, rows)
        specs = [tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in reels[0]]
        read = self._read.get_concrete_function(specs, inputs)
        return np.concatenate([read(reel, inputs) for reel in reels])

    def _read_reel(self, reel: Tensors, inputs: tf.Tensor) -> tf.Tensor:
        model = self.observer.model

        def read(weights: Tensors) -> tf.Tensor:
            fixed = [variable.value for variable in model.non_trainable_variables]
            outputs, _ = model.stateless_call(weights, fixed, inputs, training=False)
            return tf.transpose(self._task.readout(outputs))

        floats = self.reel_length * inputs.shape[0] * self._survey.floats_per_example
        if self._survey.stacks and self._survey.prefers_xla and floats <= _ACTIVATIONS_AT_ONCE:
            return tf.vectorized_map(read, reel, warn=False)  # One product for all steps.
        return tf.map_fn(read, reel, fn_output_signature=tf.float32, parallel_iterations=1)


class Checkpoints:
    """Those of one trial. It is shown weights, and nothing of the trial's coins or batches.

    To follow all candidates through all steps would cost many times the training. So the weights
    are held until training ends or memory is full, and then only the leading candidates are
    followed through them: half as many as a batch has records.
    """

    def __init__(self, replay: Replay, arm: Arm, start: list[np.ndarray]) -> None:
        assert arm.query.steps is not None
        self._replay, self._arm, self._query = replay, arm, arm.query.steps
        self._start = start if arm.start.known else None
        self._reels: list[Tensors] = []
        self._loose: list[list[np.ndarray]] = []
        self._remainders: np.ndarray | float = 0.0
        self._steps = self._held = 0
        if self._start:
            self._reels.append([tf.constant(weight[None]) for weight in start])

    @property
    def steps(self) -> int:
        return self._steps + len(self._loose)

    def add_step(self, weights: list[np.ndarray]) -> None:
        self._loose.append(weights)
        if len(self._loose) == self._replay.reel_length:
            self._wind()

    def _wind(self) -> None:
        loose, self._loose = self._loose, []
        if loose:
            self.add_reel([tf.constant(np.stack(parts)) for parts in zip(*loose, strict=True)])

    def add_reel(self, reel: Tensors) -> None:
        # An attacker who does not know the start sees the first step, which is nearly as good.
        self._start = self._start or [part[0].numpy() for part in reel]
        self._reels.append(reel)
        self._steps, self._held = self._steps + len(reel[0]), self._held + len(reel[0])
        if self._held * self._replay.weights >= _FLOATS_HELD:
            self._follow(self._observe([part[-1].numpy() for part in reel]))

    def observe(self, final: list[np.ndarray]) -> Observation:
        self._wind()
        seen = self._observe(final)
        self._follow(seen)
        return seen._replace(remainders=self._in_deviations())

    def _in_deviations(self) -> np.ndarray:
        """The remainders, in those of the sum of all steps."""
        return np.asarray(self._remainders / math.sqrt(self._steps), np.float32)

    def _observe(self, weights: list[np.ndarray]) -> Observation:
        return self._replay.observer.observe(self._arm.query, self._start, weights)

    @np.errstate(all="ignore")
    def _follow(self, now: Observation) -> None:
        """Adds the held steps to the remainders of those that lead now, and lets the steps go."""
        config, followed = self._arm.config, self._leading(now)
        rows, labels = np.divmod(followed, now.logits.shape[1])
        logits = self._replay.logits(self._reels, rows)
        pushed = likelihood.along_gradient(likelihood.centred(np.diff(logits, axis=0)), logits[:-1])
        z = likelihood.standardised(pushed[:, labels, np.arange(len(rows))])
        rate, found = min(config.sampling_rate * self._query.copies, 1), np.zeros(now.logits.shape)
        found[rows, labels] = likelihood.remainder(z, rate, config.noise_multiplier)
        self._remainders = self._remainders + found
        self._reels, self._held = [[part[-1:] for part in self._reels[-1]]], 0

    def _leading(self, now: Observation) -> np.ndarray:
        assert now.start_logits is not None
        start, logits = (np.ascontiguousarray(side.T) for side in (now.start_logits, now.logits))
        pushed = likelihood.along_gradient(likelihood.centred(logits - start), (start + logits) / 2)
        scores = pushed.T / pushed.std() + self._in_deviations()
        rivals = self._query.rivals
        count = np.clip(self._arm.config.batch_size // 2, _FEWEST_FOLLOWED, _MOST_FOLLOWED)
        count = min(count // rivals.shape[1], len(rivals))
        return rivals[np.argpartition(-scores.ravel()[rivals].max(1), count - 1)[:count]].ravel()
