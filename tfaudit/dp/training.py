"""The compiled part of `fit`: a stretch of private steps over data held on the device."""

from typing import Any

import keras
import tensorflow as tf

from tfaudit.config import DPConfig
from tfaudit.dp import devices
from tfaudit.dp.examples import Examples
from tfaudit.dp.optimizer import DPOptimizer, apply_private_step
from tfaudit.dp.sampling import Schedule
from tfaudit.dp.step import Batch, Mechanism, PrivateStep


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

    def loss(self, batch: dict[str, Any]) -> tf.Tensor:
        outputs = self._model(batch["x"], training=True)
        if self._objective is None:
            return tf.zeros(())
        return self._objective.compute_loss(
            None, batch.get("y"), outputs, batch.get("sample_weight")
        )

    def program(self, blank: Examples, config: DPConfig, chunk_size: int | None) -> Any:
        """`run(data, schedule, first, last, mechanism, secret)`, for examples like `blank`."""
        shapes = [part.shape for part in tf.nest.flatten(blank) if part is not None]
        kind = (*shapes, *(id(variable) for variable in self._model.trainable_variables))
        if kind not in self._surveys:
            with keras.StatelessScope():  # Builds the objective, which a traced loop may not do.
                self.loss(on_device(blank))
            self._surveys[kind] = devices.survey(self._model, self._model, blank.x)
        survey = self._surveys[kind]
        xla = not self._eager and (survey.prefers_xla if self._jit == "auto" else bool(self._jit))
        step = PrivateStep(self._model, self.loss, chunk_size or survey.chunk_size(config), xla)
        if (key := (kind, step.chunk_size)) not in self._programs:
            self._programs[key] = self._compile(step)
        return self._programs[key]

    def _compile(self, step: PrivateStep) -> Any:
        strategy = self._model.distribute_strategy
        replicas = strategy.num_replicas_in_sync

        def run(
            data: Any, schedule: Schedule, first: Any, last: Any, mechanism: Mechanism, secret: Any
        ) -> None:
            def fetch(positions: tf.Tensor) -> tuple[Any, tf.Tensor]:
                rows = tf.gather(schedule.rows, positions)
                return tf.nest.map_structure(lambda part: tf.gather(part, rows), data), rows >= 0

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
    pass


def on_device(examples: Examples) -> dict[str, Any]:
    given = {name: part for name, part in examples._asdict().items() if part is not None}
    return tf.nest.map_structure(tf.convert_to_tensor, given)


def _averaging(loss: Any) -> Any:
    """Each example's loss is the mean over its own positions, whatever reduction was asked for."""
    if not isinstance(loss, keras.losses.Loss):
        return loss
    twin = object.__new__(type(loss))  # copy.copy would go through saving, which not all can do.
    vars(twin).update(vars(loss), reduction="sum_over_batch_size")
    return twin
