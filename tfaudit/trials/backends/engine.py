"""The built-in trainer: a whole DP-SGD run as one compiled program, for a stack of models."""

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp import devices, loop, noise
from tfaudit.dp.step import Mechanism, PrivateStep, Tensors
from tfaudit.dp.updates import Stateless
from tfaudit.dp.validation import refuse
from tfaudit.errors import SettingError
from tfaudit.mechanism.batches import draw_schedule, stretches
from tfaudit.trials.backends.checkpoints import Checkpoints, Replay
from tfaudit.trials.backends.observer import Observer
from tfaudit.trials.jobs import Arm, Deal, FinishedJob, Job, Observation, TrainingSetup

_MOST_STACKED = 256
_GPU_BYTES_GUESS = 16 * 2**30
_SLOT_ROUNDING = 16  # Arms with few changed records share one compiled program.


class TrialInputs(NamedTuple):
    """What differs from trial to trial. `state` begins with the trainable weights."""

    state: Tensors
    rows: tf.Tensor
    offsets: tf.Tensor
    secret: tf.Tensor
    canary_secret: tf.Tensor
    y: tf.Tensor
    present: tf.Tensor
    changed_row: tf.Tensor  # For each record, the row of `changed_x` that replaces it, or -1.


class Pushes(NamedTuple):
    """Gradient canaries: for each weight, a gradient that joins steps by a record's law."""

    by_weight: tf.Tensor
    rate: tf.Tensor
    round_length: tf.Tensor

    def at(self, secret: tf.Tensor, weights: Tensors, step: tf.Tensor) -> Tensors:
        # One draw for the round says in which of its steps a canary falls, if in any.
        index = tf.range(self.by_weight.shape[0])
        word, _ = noise.random_words(secret, step // self.round_length, index)
        place = tf.cast(word, tf.float64) * 2.0**-32
        first = tf.cast(step % self.round_length, tf.float64) * self.rate
        added = tf.where((first <= place) & (place < first + self.rate), self.by_weight, 0.0)
        parts = tf.split(added, [math.prod(weight.shape) for weight in weights])
        return [tf.reshape(part, w.shape) for part, w in zip(parts, weights, strict=True)]


class ArmInputs(NamedTuple):
    """What the trials of an arm have in common."""

    x: tf.Tensor
    changed_x: tf.Tensor
    mechanism: Mechanism
    learning_rate: tf.Tensor
    span: tf.Tensor  # The first step to take, and the one to stop before.
    longest: tf.Tensor
    pushes: Pushes | None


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
        self._rule = Stateless(model, keras.optimizers.get(setup.optimizer or "sgd"))
        self._compiled: set[object] = set()
        self._compile_seconds = 0.0
        self.program = tf.function(self._train_stack, jit_compile=self._xla, autograph=False)

    def __call__(self, job: Job) -> FinishedJob:
        began, self._compile_seconds = time.perf_counter(), 0.0
        arm, rngs, deals, observations = job.arm, job.rngs(), job.dealt(), []
        while rngs:
            self._stack = self._stack or self._stack_that_fits(arm)
            stack = 1 if arm.query.steps else self._stack
            trials = self._watched_trial if arm.query.steps else self._trials
            try:
                observations += trials(arm, copy.deepcopy(rngs[:stack]), deals)
            except tf.errors.OpError as error:
                if not _is_out_of_memory(error):
                    raise
                if stack == 1:
                    raise SettingError("One model does not fit in the device's memory.") from None
                self._stack = stack // 2
                continue
            del rngs[:stack], deals[:stack]
        seconds = time.perf_counter() - began - self._compile_seconds
        return FinishedJob(observations, seconds, devices.describe(self._xla))

    def _trials(
        self, arm: Arm, rngs: list[np.random.Generator], deals: list[Deal | None]
    ) -> list[Observation]:
        starts = [self._observer.draw_start(arm.start, rng) for rng in rngs]
        states = [start + self._rule.slots for start in starts]
        for config in stretches(arm.config):
            part = dataclasses.replace(arm, config=config)
            runs = map(functools.partial(self.draw_run, part), rngs, states, deals)
            states = self.train(part, list(runs))
        shown = starts if arm.start.known else [None] * len(starts)
        finals = map(self._rule.finished, states)
        return list(map(functools.partial(self._observer.observe, arm.query), shown, finals))

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self._observer, self._setup.task)

    def _watched_trial(
        self, arm: Arm, rngs: list[np.random.Generator], deals: list[Deal | None]
    ) -> list[Observation]:
        """The first of them, which trains just as it would unwatched."""
        start = self._observer.draw_start(arm.start, rngs[0])
        state, checkpoints = start + self._rule.slots, Checkpoints(self._replay, arm, start)
        for config in stretches(arm.config):
            part = dataclasses.replace(arm, config=config)
            run = self.draw_run(part, rngs[0], state, deals[0])
            state = self._train_in_reels(part, run, checkpoints.add_reel)
        return [checkpoints.observe(self._rule.finished(state))]

    def draw_run(
        self,
        arm: Arm,
        rng: np.random.Generator,
        state: Tensors | None = None,
        deal: Deal | None = None,
    ) -> TrialInputs:
        state = state or self._observer.draw_start(arm.start, rng) + self._rule.slots
        schedule = draw_schedule(arm.config, rng)
        secrets = noise.draw_secret(rng), noise.draw_secret(rng)[0]
        change, y = arm.change, self._setup.y.copy()
        present, changed_row = np.ones(len(y), bool), np.full(len(y), -1, np.int32)
        y[change.slots], present[change.slots] = change.y, ~change.absent
        if deal is None:
            changed_row[change.slots] = np.arange(len(change.slots))
        else:  # Such an arm changes nothing itself, but to leave slots blank.
            y[deal.slots], present[deal.slots], changed_row[deal.slots] = deal.y, True, deal.rows
        return TrialInputs(state, *schedule, *secrets, y, present, changed_row)

    def train(self, arm: Arm, runs: list[TrialInputs]) -> list[Tensors]:
        """The state that each run ends in."""
        finals = [part.numpy() for part in self._run(*self.arguments(arm, runs))]
        return [[part[index] for part in finals] for index in range(len(runs))]

    def _train_in_reels(
        self, arm: Arm, run: TrialInputs, show: Callable[[Tensors], None]
    ) -> Tensors:
        """The state that it ends in. On the way, it shows the weights after each step."""
        length, steps, parts = self._replay.reel_length, arm.config.steps, len(run.state)
        stacked, shared, *sizes = self.arguments(arm, [run], length)
        for first in range(0, steps, length):
            span = tf.constant([first, min(first + length, steps)])
            results = self._run(stacked, shared._replace(span=span), *sizes)
            stacked = stacked._replace(state=results[:parts])
            show([reel[: steps - first] for reel in results[parts:]])
        return [part[0].numpy() for part in stacked.state]

    def _run(self, stacked: TrialInputs, shared: ArmInputs, *sizes: int) -> Tensors:
        parts = tf.nest.flatten((stacked, shared))
        signature = sizes, *(tuple(part.shape) for part in parts if part is not None)
        if signature not in self._compiled:
            began = time.perf_counter()
            self._compile(stacked, shared._replace(span=tf.constant([0, 0])), *sizes)
            self._compiled.add(signature)
            self._compile_seconds += time.perf_counter() - began
        return self.program(stacked, shared, *sizes)

    def _compile(self, *arguments: object) -> None:
        try:
            self.program(*arguments)
        except devices.XLA_ERRORS:
            if not (self._xla and self._xla_is_optional):
                raise
            self._xla, self.program = False, tf.function(self._train_stack, autograph=False)
            self.program(*arguments)

    def arguments(
        self, arm: Arm, runs: list[TrialInputs], reel_length: int = 0
    ) -> tuple[TrialInputs, ArmInputs, int, int]:
        """The arguments of `program`."""
        config = arm.config
        # Few stack sizes, so few programs: fill up to a power of two with repeats.
        runs = runs + runs[-1:] * (2 ** math.ceil(math.log2(len(runs))) - len(runs))
        length = max(len(run.rows) for run in runs)
        runs = [run._replace(rows=np.pad(run.rows, (0, length - len(run.rows)))) for run in runs]
        stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *runs)

        shared = ArmInputs(
            x=self._x,
            changed_x=self._changed_x(arm),
            mechanism=Mechanism.of(config.l2_norm_clip, config.noise_multiplier, config.batch_size),
            learning_rate=np.float32(config.learning_rate),
            span=np.array([0, config.steps], np.int32),
            longest=np.diff(stacked.offsets).max(0),
            pushes=self._pushes(arm),
        )
        stacked, shared = tf.nest.map_structure(_as_tensor, (stacked, shared))
        return stacked, shared, self._survey.chunk_size(config), reel_length

    def _changed_x(self, arm: Arm) -> tf.Tensor:
        if arm.query.candidates:
            return tf.reshape(self._observer.candidates, [-1, self._x.shape[1]])
        x = arm.change.x.reshape(-1, self._x.shape[1]).astype(np.float32)
        return np.pad(x, ((0, -len(x) % _SLOT_ROUNDING if len(x) else _SLOT_ROUNDING), (0, 0)))

    def _pushes(self, arm: Arm) -> Pushes | None:
        if arm.pushes is None:
            return None
        config, variables = arm.config, self._observer.model.trainable_variables
        by_weight = np.zeros(sum(math.prod(v.shape) for v in variables), np.float32)
        by_weight[arm.query.coordinates] = arm.pushes * config.l2_norm_clip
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
        self, runs: TrialInputs, shared: ArmInputs, chunk_size: int, reel_length: int
    ) -> Tensors:
        """The states. With a `reel_length`, a single run's reel follows its state."""
        model, stacked = self._observer.model, runs.rows.shape[0] > 1

        def loss(batch: dict[str, tf.Tensor]) -> tf.Tensor:
            return self._setup.task.loss(batch["y"], model(batch["x"], training=True))

        def fetch(run: TrialInputs, rows: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            tables = shared.x, run.y, run.present, run.changed_row
            x, y, present, slots = (tf.gather(table, rows) for table in tables)
            x = tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x
            x = tf.where(slots[:, None] >= 0, tf.gather(shared.changed_x, tf.maximum(slots, 0)), x)
            return {"x": tf.reshape(x, [-1, *self._setup.x.shape[1:]]), "y": y}, present

        def record(reel: Tensors, number: tf.Tensor, weights: Tensors) -> Tensors:
            at, pairs = [[number - shared.span[0]]], zip(reel, weights, strict=True)
            return [tf.tensor_scatter_nd_update(part, at, weight[None]) for part, weight in pairs]

        def train(run: TrialInputs) -> tuple[Tensors, Tensors]:
            rule, state, added = self._rule, run.state, None
            if self._setup.optimizer is None:
                state = rule.with_learning_rate(state, shared.learning_rate)
            if shared.pushes is not None:
                added = functools.partial(shared.pushes.at, run.canary_secret, rule.weights(state))
            of_run = functools.partial(fetch, run)
            batches = loop.Batches(of_run, run.rows, run.offsets, shared.longest, added)
            step = PrivateStep(model, loss, chunk_size, self._xla, stacked)
            given = step, rule, state, batches, shared.mechanism, run.secret
            if not reel_length:
                return loop.train(*given, tf.unstack(shared.span))
            reel = [tf.zeros([reel_length, *w.shape], w.dtype) for w in rule.weights(state)]
            return loop.train(*given, tf.unstack(shared.span), record, reel)

        if stacked:
            return tf.vectorized_map(lambda run: train(run)[0], runs, warn=False)
        state, reel = train(tf.nest.map_structure(lambda part: part[0], runs))
        return [*(part[None] for part in state), *reel]


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """When an upload does not fit, TensorFlow reports an internal error."""
    on_upload = "Dst tensor is not initialized" in error.message
    return on_upload or isinstance(error, tf.errors.ResourceExhaustedError)


def _as_tensor(value: object) -> tf.Tensor | None:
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
