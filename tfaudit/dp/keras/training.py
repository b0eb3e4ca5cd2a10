"""The compiled part of `fit`: a stretch of private steps over data held on the device."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfaudit import internals
from tfaudit.dp import devices, loop, noise
from tfaudit.dp.keras import preflight
from tfaudit.dp.keras.examples import Examples, unpadded
from tfaudit.dp.keras.optimizer import DPOptimizer
from tfaudit.dp.step import Mechanism, PrivateStep
from tfaudit.dp.updates import InPlace
from tfaudit.dp.validation import refuse
from tfaudit.dp.watching import watcher_of
from tfaudit.mechanism.batches import draw_schedule
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.samplers.base import Schedule

Program = Callable[[Schedule, tf.Tensor, Mechanism, tf.Tensor], None]
"""Takes the steps of a schedule from a first up to a last, with a secret for their noise."""


class CompiledTraining:
    """What `compile` was told, and the programs traced from it. None of it is saved."""

    def __init__(
        self, model: keras.Model, optimizer: DPOptimizer, compiled: dict[str, Any]
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._jit, self._eager = compiled["jit_compile"], compiled["run_eagerly"]
        self._programs: dict[Hashable, Callable[..., None]] = {}
        self._surveys: dict[Hashable, devices.Survey] = {}
        self._objective = None
        if compiled["loss"] is not None:
            self._objective = _Objective()
            if hasattr(model, "output_names"):
                self._objective.output_names = model.output_names
            loss = keras.tree.map_structure(_averaging, compiled["loss"])
            self._objective.compile(None, loss, compiled["loss_weights"])

    def loss(self, example: dict[str, Any]) -> tf.Tensor:
        x, y, sample_weight = unpadded(example)
        return self._loss_of(y, self._model(x, training=True), sample_weight)

    def _loss_of(self, y: Any, outputs: Any, sample_weight: Any = None) -> tf.Tensor:
        if self._objective is None:
            return tf.zeros(())
        return self._objective.compute_loss(None, y, outputs, sample_weight)

    def program(
        self, examples: Examples, config: DPConfig, chunk_size: int | None, problems: Iterable[str]
    ) -> Program:
        """Raises these problems, and all others that the model or the examples have, as one."""
        model, problems = self._model, list(problems)
        sample = preflight.synthetic(examples)
        one = sample.take([0]).as_tensors()
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, one)
        kind = (repr(specs), *(id(variable) for variable in model.trainable_variables))
        try:
            survey = self._surveys.get(kind) or devices.survey(model, self.loss, one)
        except Exception:
            refuse(problems)  # They may be why it cannot be traced.
            raise
        problems += survey.problems
        # Running a model that writes would change it.
        checks = preflight.Checks(model, self.loss, self._loss_of, survey, examples, sample)
        if not survey.problems:
            losses = internals.compiled_losses(self._objective) if self._objective else []
            problems += checks.record_problems(losses)
        xla = not self._eager and (survey.prefers_xla if self._jit == "auto" else bool(self._jit))
        step = PrivateStep(model, self.loss, chunk_size or survey.chunk_size(config), xla)
        if kind not in self._surveys and not survey.problems:
            problems += checks.loss_problems()
            problems += [] if problems else checks.overflow_problems()
            problems += [] if problems else checks.gradient_problems(step)
        refuse(problems)
        self._surveys[kind], data = survey, examples.as_tensors()
        if (kind, step.chunk_size) not in self._programs:
            self._programs[kind, step.chunk_size] = self._proven(step, data, config)
        program = functools.partial(self._programs[kind, step.chunk_size], data)
        watcher = watcher_of(model.trainable_variables)
        return _step_by_step(program, watcher) if watcher else program

    def _proven(self, step: PrivateStep, data: Any, config: DPConfig) -> Callable[..., None]:
        """A program that has been run for no steps, so that what fails has spent nothing."""
        rule, rng = InPlace(self._model, self._optimizer.inner_optimizer), np.random.default_rng(0)

        def run(
            data: Any, schedule: Schedule, span: tf.Tensor, mechanism: Mechanism, secret: tf.Tensor
        ) -> None:
            def fetch(rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
                examples = tf.nest.map_structure(lambda part: tf.gather(part, rows), data)
                return examples, examples.get("share", rows >= 0)

            batches = loop.Batches(fetch, *schedule)
            loop.train(step, rule, [], batches, mechanism, secret, tf.unstack(span))

        # XLA cannot compile the exchange between replicas.
        xla = step.xla and self._model.distribute_strategy.num_replicas_in_sync == 1
        program = run if self._eager else tf.function(run, jit_compile=xla, autograph=False)
        schedule = tf.nest.map_structure(tf.constant, draw_schedule(config, rng))
        secret = tf.constant(noise.draw_secret(rng))
        try:
            program(data, schedule, tf.constant([0, 0]), Mechanism.of(1, 1, 1), secret)
        except devices.XLA_ERRORS:
            if not xla or self._jit != "auto":
                raise
            return self._proven(dataclasses.replace(step, xla=False), data, config)
        return program


def _step_by_step(program: Program, after_step: Callable[[], None]) -> Program:
    """The very same steps, since a step's batch and noise follow from its number."""

    def run(schedule: Schedule, span: tf.Tensor, mechanism: Mechanism, secret: tf.Tensor) -> None:
        for number in range(*span.numpy()):
            program(schedule, tf.constant([number, number + 1]), mechanism, secret)
            after_step()

    return run


class _Objective(keras.Model):
    """Has no weights. It lends Keras's matching of losses to outputs, and nothing else."""


def _averaging(loss: Any) -> Any:
    """Each example's loss is the mean over its own positions, whatever reduction was asked for."""
    if not isinstance(loss, keras.losses.Loss):
        return loss
    twin = object.__new__(type(loss))  # copy.copy would go through saving, which not all can do.
    vars(twin).update(vars(loss), reduction="sum_over_batch_size")
    return twin
