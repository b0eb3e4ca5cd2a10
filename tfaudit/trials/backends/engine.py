"""The built-in trainer: a whole DP-SGD run as one compiled program, for a stack of models."""

import copy
import dataclasses
import math
import time
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfaudit.dp import devices, noise
from tfaudit.dp.step import Batch, Mechanism, PrivateStep
from tfaudit.dp.validation import refuse
from tfaudit.errors import SettingError
from tfaudit.mechanism.batches import draw_schedule, stretches
from tfaudit.trials.backends.observer import Observer
from tfaudit.trials.jobs import Arm, FinishedJob, Job, TrainingSetup

_MOST_STACKED = 256
_GPU_BYTES_GUESS = 16 * 2**30
_SLOT_ROUNDING = 16  # Arms with few changed records share one compiled program.


class TrialInputs(NamedTuple):
    """What differs from trial to trial."""

    start: list[Any]
    rows: Any
    offsets: Any
    secret: Any
    canary_secret: Any


class ArmInputs(NamedTuple):
    """What the trials of an arm have in common."""

    x: Any
    y: Any
    slot_of_row: Any
    present: Any
    changed_x: Any
    mechanism: Mechanism
    learning_rate: Any
    steps: Any
    longest: Any
    pushes: Any


class Pushes(NamedTuple):
    """Gradient canaries. Each joins a step by the same law as a record."""

    by_weight: Any
    rate: Any
    round_length: Any


class Engine:
    """Trains and observes the trials of a job. `stack` and `xla` default to what pays here."""

    def __init__(
        self, setup: TrainingSetup, stack: int | None = None, xla: bool | None = None
    ) -> None:
        self._setup = setup
        self._observer = Observer(setup)
        model = self._observer.model
        self._survey = devices.survey(model, lambda x: model(x, training=True), setup.x[:1])
        refuse(self._survey.problems)
        self._xla = self._survey.prefers_xla if xla is None else xla
        self._stack, self._xla_is_optional = stack, xla is None
        self._x = _compact(setup.x.reshape(len(setup.x), -1))
        self._compiled: set[Any] = set()
        self._compile_seconds = 0.0
        self.program = tf.function(self._train_stack, jit_compile=self._xla, autograph=False)

    def __call__(self, job: Job) -> FinishedJob:
        began, self._compile_seconds = time.perf_counter(), 0.0
        arm, rngs, observations = job.arm, job.rngs(), []
        while rngs:
            stack = self._stack = self._stack or self._stack_that_fits(arm)
            try:
                starts, finals = self._train_whole(arm, copy.deepcopy(rngs[:stack]))
            except tf.errors.OpError as error:
                if not _is_out_of_memory(error):
                    raise
                if stack == 1:
                    raise SettingError("One model does not fit in the device's memory.") from None
                self._stack = stack // 2
                continue
            for start, final in zip(starts, finals, strict=True):
                shown = start if arm.start.known else None
                observations.append(self._observer.observe(arm.query, shown, final))
            del rngs[:stack]
        seconds = time.perf_counter() - began - self._compile_seconds
        return FinishedJob(observations, seconds, devices.describe(self._xla))

    def _train_whole(self, arm: Arm, rngs: list[np.random.Generator]) -> tuple[Any, Any]:
        """The starting and final weights of each trial."""
        starts = weights = [self._observer.draw_start(arm.start, rng) for rng in rngs]
        for config in stretches(arm.config):
            part = dataclasses.replace(arm, config=config)
            pairs = zip(rngs, weights, strict=True)
            weights = self.train(part, [self.draw_run(part, rng, start) for rng, start in pairs])
        return starts, weights

    def draw_run(self, arm: Arm, rng: np.random.Generator, start: Any = None) -> TrialInputs:
        start = start or self._observer.draw_start(arm.start, rng)
        schedule = draw_schedule(arm.config, rng)
        return TrialInputs(start, *schedule, noise.draw_secret(rng), noise.draw_secret(rng)[0])

    def train(self, arm: Arm, runs: list[TrialInputs]) -> list[list[np.ndarray]]:
        """The final trainable weights of each run."""
        stacked, shared, chunk_size = self.arguments(arm, runs)
        signature = (
            chunk_size,
            *(tuple(p.shape) for p in tf.nest.flatten((stacked, shared)) if p is not None),
        )
        if signature not in self._compiled:
            began = time.perf_counter()
            self._compile(stacked, shared._replace(steps=tf.constant(0)), chunk_size)
            self._compiled.add(signature)
            self._compile_seconds += time.perf_counter() - began
        finals = [weight.numpy() for weight in self.program(stacked, shared, chunk_size)]
        return [[weight[index] for weight in finals] for index in range(len(runs))]

    def _compile(self, *arguments: Any) -> None:
        try:
            self.program(*arguments)
        except devices.XLA_ERRORS:
            if not (self._xla and self._xla_is_optional):
                raise
            self._xla, self.program = False, tf.function(self._train_stack, autograph=False)
            self.program(*arguments)

    def compiler_ir(self, arm: Arm, runs: list[TrialInputs], stage: str) -> str:
        """The XLA program for these runs, as text."""
        return str(
            self.program.experimental_get_compiler_ir(*self.arguments(arm, runs))(stage=stage)
        )

    def arguments(self, arm: Arm, runs: list[TrialInputs]) -> tuple[TrialInputs, ArmInputs, int]:
        """The arguments of `program`."""
        config, change = arm.config, arm.change
        # Few stack sizes, so few programs: fill up to a power of two with repeats.
        runs = runs + runs[-1:] * (2 ** math.ceil(math.log2(len(runs))) - len(runs))
        length = max(len(run.rows) for run in runs)
        runs = [run._replace(rows=np.pad(run.rows, (0, length - len(run.rows)))) for run in runs]
        stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *runs)

        y, slot_of_row = self._setup.y.copy(), np.full(config.size, -1, np.int32)
        y[change.slots], slot_of_row[change.slots] = change.y, np.arange(len(change.slots))
        slots = max(math.ceil(len(change.slots) / _SLOT_ROUNDING), 1) * _SLOT_ROUNDING
        changed_x = np.zeros((slots, self._x.shape[1]), np.float32)
        changed_x[: len(change.x)] = change.x.reshape(-1, self._x.shape[1])
        numbers = config.l2_norm_clip, config.noise_multiplier, config.batch_size
        shared = ArmInputs(
            x=self._x,
            y=y,
            slot_of_row=slot_of_row,
            present=~np.isin(np.arange(config.size), change.slots[change.absent]),
            changed_x=changed_x,
            mechanism=Mechanism(*map(np.float32, numbers)),
            learning_rate=np.float32(config.learning_rate),
            steps=np.int32(config.steps),
            longest=np.diff(stacked.offsets).max(0),
            pushes=self._pushes(arm, runs[0].start),
        )
        stacked, shared = tf.nest.map_structure(_as_tensor, (stacked, shared))
        return stacked, shared, self._survey.chunk_size(config)

    def _pushes(self, arm: Arm, weights: list[np.ndarray]) -> Pushes | None:
        if arm.pushes is None:
            return None
        by_weight = np.zeros(sum(weight.size for weight in weights), np.float32)
        by_weight[arm.query.coordinates] = arm.pushes
        config = arm.config
        length = np.int32(config.sampler.round_length(config))
        return Pushes(by_weight, np.float64(config.sampling_rate), length)

    def _stack_that_fits(self, arm: Arm) -> int:
        """A CPU is fastest with one model in its cache; a GPU needs many to be busy."""
        if not devices.has_gpu() or not self._survey.stacks:
            return 1
        chunk = self._survey.chunk_size(arm.config)
        weights = self._observer.model.count_params()
        floats = (
            3 * chunk * self._survey.floats_per_example
            + 6 * weights
            + next(stretches(arm.config)).steps * arm.config.batch_size
        )
        # TensorFlow does not tell a GPU's size. Guess, and halve when memory runs out.
        room = _GPU_BYTES_GUESS // (4 * floats)
        return int(2 ** math.floor(math.log2(np.clip(room, 1, _MOST_STACKED))))

    def _train_stack(
        self, runs: TrialInputs, shared: ArmInputs, chunk_size: int
    ) -> list[tf.Tensor]:
        private = PrivateStep(
            self._observer.model, self._batch_loss, chunk_size, self._xla, runs.rows.shape[0] > 1
        )
        if private.stacked:
            return tf.vectorized_map(
                lambda run: self._train(private, run, shared), runs, warn=False
            )
        run = tf.nest.map_structure(lambda part: part[0], runs)
        return [weight[None] for weight in self._train(private, run, shared)]

    def _batch_loss(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        return self._setup.task.loss(batch["y"], self._observer.model(batch["x"], training=True))

    def _train(self, private: PrivateStep, run: TrialInputs, shared: ArmInputs) -> list[tf.Tensor]:
        def fetch(positions: tf.Tensor) -> tuple[Any, tf.Tensor]:
            rows = tf.gather(run.rows, positions)
            x, y, slots = (tf.gather(table, rows) for table in shared[:3])
            x = tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x
            x = tf.where(slots[:, None] >= 0, tf.gather(shared.changed_x, tf.maximum(slots, 0)), x)
            return {"x": tf.reshape(x, [-1, *self._setup.x.shape[1:]]), "y": y}, tf.gather(
                shared.present, rows
            )

        def train_step(step: tf.Tensor, weights: list[tf.Tensor]) -> tuple[Any, ...]:
            begin, end = tf.gather(run.offsets, step), tf.gather(run.offsets, step + 1)
            batch = Batch(fetch, begin, end, tf.gather(shared.longest, step))
            gradients = private.gradient(weights, batch, shared.mechanism, run.secret, step)
            if shared.pushes is not None:
                gradients = _with_pushes(gradients, shared, run.canary_secret, step)
            pairs = zip(weights, gradients, strict=True)
            return step + 1, [w - tf.cast(shared.learning_rate, w.dtype) * g for w, g in pairs]

        loop = tf.while_loop(
            lambda step, _: step < shared.steps, train_step, (0, run.start), parallel_iterations=1
        )
        return loop[1]


def _with_pushes(
    gradients: list[tf.Tensor], shared: ArmInputs, secret: tf.Tensor, step: tf.Tensor
) -> list[tf.Tensor]:
    by_weight, rate, round_length = shared.pushes
    # One draw for the round says in which of its steps a canary falls, if in any.
    draw, first = step // round_length, tf.cast(step % round_length, tf.float64) * rate
    words = noise.random_words(secret, draw, tf.range(by_weight.shape[0]))[0]
    place = tf.cast(words, tf.float64) * 2.0**-32
    joins = tf.cast((first <= place) & (place < first + rate), tf.float32)
    added = joins * by_weight * shared.mechanism.l2_norm_clip / shared.mechanism.batch_size
    parts = tf.split(added, [math.prod(gradient.shape) for gradient in gradients])
    return [g + tf.reshape(part, g.shape) for g, part in zip(gradients, parts, strict=True)]


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """When an upload does not fit, TensorFlow reports an internal error."""
    on_upload = "Dst tensor is not initialized" in error.message
    return on_upload or isinstance(error, tf.errors.ResourceExhaustedError)


def _as_tensor(value: Any) -> tf.Tensor | None:
    return None if value is None else tf.convert_to_tensor(value)


def _compact(x: np.ndarray) -> tf.Tensor:
    """Pixels go back to bytes, where that loses nothing: a quarter of the memory traffic."""
    blocks = np.array_split(x, math.ceil(x.size / 2**22))
    if x.min() >= 0 and x.max() <= 1:
        packed = [np.rint(block * 255).astype(np.uint8) for block in blocks]
        pairs = zip(packed, blocks, strict=True)
        if all(np.allclose(p / np.float32(255), b, rtol=2e-7, atol=0) for p, b in pairs):
            return tf.constant(np.concatenate(packed))
    return tf.constant(x)
