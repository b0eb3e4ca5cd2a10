"""The compiled part of `fit`: a stretch of private steps over data held on the device."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp import devices, noise
from tfaudit.dp.keras import preflight
from tfaudit.dp.keras.examples import Examples, unpadded
from tfaudit.dp.keras.optimizer import DPOptimizer, apply_private_step
from tfaudit.dp.step import Batch, Mechanism, PrivateStep
from tfaudit.dp.validation import refuse
from tfaudit.mechanism.batches import draw_schedule
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.samplers.base import Schedule

Program = Callable[[Schedule, int, int, Mechanism, tf.Tensor], None]
"""Takes the steps of a schedule from a first up to a last, with a secret for their noise."""


class Training:
    """What `compile` was told, and the programs traced from it. None of it is saved."""

    def __init__(
        self, model: keras.Model, optimizer: DPOptimizer, compiled: dict[str, Any]
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._jit, self._eager = compiled["jit_compile"], compiled["run_eagerly"]
        self._programs: dict[Any, Any] = {}
        self._surveys: dict[Any, devices.Survey] = {}
        self._objective = None
        if compiled["loss"] is not None:
            # A model without weights lends Keras's matching of losses to outputs, and nothing else.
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
            problems += checks.label_problems(self._objective.parts() if self._objective else [])
            problems += checks.record_problems()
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
        run = self._programs[kind, step.chunk_size]

        def program(
            schedule: Schedule, first: int, last: int, mechanism: Mechanism, secret: tf.Tensor
        ) -> None:
            run(data, schedule, np.int32(first), np.int32(last), mechanism, secret)

        return program

    def _proven(self, step: PrivateStep, data: Any, config: DPConfig) -> Any:
        """A program that has been run for no steps, so that what fails has spent nothing."""
        rng, run = np.random.default_rng(0), self._compile(step)
        schedule = tf.nest.map_structure(tf.constant, draw_schedule(config, rng))
        mechanism, secret = Mechanism(*np.ones(3, np.float32)), tf.constant(noise.draw_secret(rng))
        try:
            run(data, schedule, np.int32(0), np.int32(0), mechanism, secret)
        except devices.XLA_ERRORS:
            if not step.xla or self._jit != "auto":
                raise
            return self._proven(dataclasses.replace(step, xla=False), data, config)
        return run

    def _compile(self, step: PrivateStep) -> Any:
        strategy = self._model.distribute_strategy
        replicas = strategy.num_replicas_in_sync

        def run(
            data: Any, schedule: Schedule, first: Any, last: Any, mechanism: Mechanism, secret: Any
        ) -> None:
            def fetch(positions: tf.Tensor) -> tuple[Any, tf.Tensor]:
                rows = tf.gather(schedule.rows, positions)
                examples = tf.nest.map_structure(lambda part: tf.gather(part, rows), data)
                return examples, examples.get("share", rows >= 0)

            def on_replica(number: tf.Tensor) -> None:
                replica = tf.distribute.get_replica_context().replica_id_in_sync_group
                begin, end = (tf.gather(schedule.offsets, number + side) for side in (0, 1))
                begin, end = (
                    begin + (end - begin) * (replica + side) // replicas for side in (0, 1)
                )
                batch = Batch(fetch, begin, end, end - begin)
                apply_private_step(self._optimizer, step, batch, mechanism, secret, number)

            def one_step(number: tf.Tensor) -> list[tf.Tensor]:
                strategy.run(on_replica, (number,)) if replicas > 1 else on_replica(number)
                return [number + 1]

            tf.while_loop(lambda number: number < last, one_step, [first], parallel_iterations=1)

        # XLA cannot compile the exchange between replicas.
        return (
            run
            if self._eager
            else tf.function(run, jit_compile=step.xla and replicas == 1, autograph=False)
        )


class _Objective(keras.Model):
    def parts(self) -> list[keras.losses.Loss]:
        """The loss of each output, once it has been called."""
        return [part.loss for part in self._compile_loss._flat_losses]


def _averaging(loss: Any) -> Any:
    """Each example's loss is the mean over its own positions, whatever reduction was asked for."""
    if not isinstance(loss, keras.losses.Loss):
        return loss
    twin = object.__new__(type(loss))  # copy.copy would go through saving, which not all can do.
    vars(twin).update(vars(loss), reduction="sum_over_batch_size")
    return twin
