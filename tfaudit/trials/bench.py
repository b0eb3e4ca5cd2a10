"""A copy of the audited model, to draw starts and observe trained weights. Keras 2 and 3."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.outputs import as_logits
from tfaudit.trials.jobs import Observation, Probe, Start, Subject

_SEPARATE_VARIABLES = 3


class Bench:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.model = self.build()
        self.model.set_weights(subject.weights)
        self._as_built = self.trainable(self.model)
        places = {id(variable): at for at, variable in enumerate(self.model.trainable_variables)}
        self._initializers = [
            (places[id(variable)], initializer)
            for variable, initializer in _random_initializers(self.model)
            if id(variable) in places
        ]
        self._sample = tf.constant(subject.x[subject.accuracy_rows])
        self._read = tf.function(self._read_model, autograph=False)

    def build(self) -> Any:
        assert self._subject.build_model is not None
        model = self._subject.build_model()
        if not model.built:
            model(self._subject.x[:1])
        return model

    @staticmethod
    def trainable(model: Any) -> list[np.ndarray]:
        return [variable.numpy() for variable in model.trainable_variables]

    def draw_start(self, start: Start, rng: np.random.Generator) -> list[np.ndarray]:
        """The trainable weights that a trial starts from."""
        if start.trainable is not None:
            return start.trainable
        weights = list(self._as_built)
        for place, initializer in self._initializers:
            if start.fresh:
                config = {**initializer.get_config(), "seed": int(rng.integers(1, 2**31 - 1))}
                weights[place] = np.asarray(
                    type(initializer).from_config(config)(weights[place].shape)
                )
            weights[place] = weights[place] * np.float32(start.scale)
        return weights

    def observe(self, probe: Probe, start: list[Any] | None, final: list[Any]) -> Observation:
        """`start` is None where the attacker does not know it."""
        read = tf.nest.map_structure(np.asarray, self._read(start, final, *probe))
        guesses = read["sample"].argmax(1)
        accuracy = float(np.mean(guesses == self._subject.y[self._subject.accuracy_rows]))
        return Observation(read["final"], accuracy, read.get("start"), read.get("changes"))

    def _logits(self, inputs: tf.Tensor) -> tf.Tensor:
        return as_logits(self.model(inputs, training=False), self._subject.probabilities)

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


def _random_initializers(model: Any) -> Iterator[tuple[Any, Any]]:
    """Variables and their seeded initializers, paired by Keras's naming: kernel_initializer."""
    for layer in model._flatten_layers():
        for attribute, initializer in vars(layer).items():
            if attribute.endswith("_initializer") and hasattr(initializer, "seed"):
                name = attribute.removesuffix("_initializer")
                for candidate in (name, f"{name}_kernel", name.replace("depthwise", "kernel")):
                    if getattr(layer, candidate, None) is not None:
                        yield getattr(layer, candidate), initializer
                        break
