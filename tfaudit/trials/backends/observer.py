"""A copy of the audited model, to draw starts and observe trained weights. Keras 2 and 3."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.errors import SettingError
from tfaudit.trials.backends.initializers import draw, find_initializers, on_new_variable
from tfaudit.trials.jobs import Observation, Query, Start, TrainingSetup

_SEPARATE_VARIABLES = 3
_INPUTS_AT_ONCE = 1024


class Observer:
    """Draws the weights that a trial starts from, and reads those that it ends with."""

    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        seen: list[tuple[Any, Any]] = []
        with on_new_variable(lambda variable, source, _: seen.append((variable, source))):
            self.model = self.build()
        rebuilt = self.trainable(self.model)
        self._adopt_weights()
        self._as_built = self.trainable(self.model)
        self._initializers = find_initializers(self.model, seen, rebuilt)
        self._sample = tf.constant(setup.x[setup.accuracy_rows])
        self._read = tf.function(self._read_model, autograph=False)
        self.candidates = None if setup.candidates is None else tf.constant(setup.candidates)
        self._last_start: tuple[list[np.ndarray], np.ndarray] | None = None

    def build(self) -> Any:
        assert self._setup.build_model is not None
        if self._setup.keras_state:
            self._setup.keras_state.apply()
        model = self._setup.build_model()
        if not model.built:
            model(self._setup.x[:1])
        return model

    def _adopt_weights(self) -> None:
        """Gives the model the setup's weights, unless it is another model."""
        weights, likeness = self._setup.weights or [], self._setup.likeness
        difference: str | None = "its weights have other shapes"
        if [tuple(w.shape) for w in self.model.weights] == [np.shape(w) for w in weights]:
            self.model.set_weights(weights)
            difference = likeness.difference(self.model) if likeness else None
        if difference:
            raise SettingError(
                f"The model's builder made another model for the trials: {difference}. It must "
                "build the same one on every call and in every process, so set inside it "
                "whatever it depends on."
            )

    @staticmethod
    def trainable(model: Any) -> list[np.ndarray]:
        return [variable.numpy() for variable in model.trainable_variables]

    def draw_start(self, start: Start, rng: np.random.Generator) -> list[np.ndarray]:
        """The trainable weights that a trial starts from."""
        if start.trainable is not None:
            return start.trainable
        if (start.fresh or start.scale != 1) and self._initializers.unknown:
            raise SettingError(
                "init and init_scale need to know how each weight is drawn, and cannot tell for "
                f"{', '.join(self._initializers.unknown)}. Give each an initializer from "
                "keras.initializers, or leave init fixed and init_scale at 1."
            )
        if start.fresh and not (self._initializers.random and start.scale):
            raise SettingError(
                "There is no random start to draw: every trainable weight starts from a constant. "
                "Leave init fixed."
            )
        weights = list(self._as_built)
        for place, initializer in self._initializers.random:
            if start.fresh:
                weights[place] = draw(initializer, np.shape(weights[place]), rng)
            weights[place] = weights[place] * np.float32(start.scale)
        return weights

    def observe(self, query: Query, start: list[Any] | None, final: list[Any]) -> Observation:
        """`start` is None where the attacker does not know it."""
        if query.candidates:
            read = self._read(None, final, self.candidates, None, None)
            if start is not None:
                read["start"] = self._candidates_at(start)
        else:
            read = self._read(start, final, query.queries, query.contrast, query.coordinates)
        read = {name: np.asarray(value) for name, value in read.items()}
        accuracy = self._setup.task.utility(
            read["sample"], self._setup.y[self._setup.accuracy_rows]
        )
        return Observation(read["final"], accuracy, read.get("start"), read.get("changes"))

    def _candidates_at(self, start: list[np.ndarray]) -> np.ndarray:
        """Their logits, which are computed once if all trials share a start."""
        if not (self._last_start and all(map(np.array_equal, self._last_start[0], start))):
            logits = self._read(None, start, self.candidates, None, None)["final"]
            self._last_start = start, logits.numpy()
        return self._last_start[1]

    def _logits(self, inputs: tf.Tensor) -> tf.Tensor:
        parts: list[tf.Tensor] = []
        for at in range(0, inputs.shape[0], _INPUTS_AT_ONCE):
            with tf.control_dependencies(parts[-1:]):  # So that few activations are in memory.
                outputs = self.model(inputs[at : at + _INPUTS_AT_ONCE], training=False)
            parts.append(self._setup.task.readout(outputs))
        return tf.concat(parts, 0)

    def _read_model(
        self, start: Any, final: Any, queries: tf.Tensor, contrast: Any, coordinates: Any
    ) -> dict[str, tf.Tensor]:
        variables = self.model.trainable_variables
        moved = final if start is None else [b - a for a, b in zip(start, final)]
        read, changes = {}, []
        for name, weights in (("start", start), ("final", final)):
            if weights is None:
                continue
            for variable, weight in zip(variables, weights):
                variable.assign(weight)
            with tf.GradientTape() as tape:
                read[name] = self._logits(queries)
                target = None if contrast is None else tf.reduce_sum(read[name] * contrast)
            if target is not None:
                changes += _projections(moved, tape.gradient(target, variables))
        if changes:
            read["changes"] = tf.stack(changes)
        if coordinates is not None:
            read["changes"] = tf.gather(
                tf.concat([tf.reshape(m, [-1]) for m in moved], 0), coordinates
            )
        return {**read, "sample": self._logits(self._sample)}


def _projections(moved: list[tf.Tensor], directions: list[Any]) -> list[tf.Tensor]:
    """How far the weights moved along a direction: the first variables apart, the rest as one."""
    directions = [tf.zeros(()) if d is None else tf.convert_to_tensor(d) for d in directions]
    products = [tf.reduce_sum(m * d) for m, d in zip(moved, directions)]
    squares = [tf.reduce_sum(d * d) for d in directions]
    parts = [slice(at, at + 1) for at in range(min(len(moved) - 1, _SEPARATE_VARIABLES))]
    parts.append(slice(len(parts), None))
    return [
        tf.math.divide_no_nan(tf.add_n(products[part]), tf.sqrt(tf.add_n(squares[part])))
        for part in parts
    ]
