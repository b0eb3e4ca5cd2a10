"""Classification: cross-entropy, one logit for each class, and accuracy. Keras 2 and 3."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.errors import TrainerError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_TRANSPARENT = ("Identity", "Cast", "Reshape", "Squeeze")


@dataclasses.dataclass(frozen=True)
class Classification:
    """A `Task` with integer labels. A model with a single output gives that of class 1.

    Attributes:
        probabilities: whether the model gives those, and not logits.
    """

    classes: int
    probabilities: bool = False

    def loss(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        import keras
        import tensorflow as tf

        labels, logits = tf.reshape(tf.cast(labels, tf.int32), [-1]), not self.probabilities
        outputs = tf.cast(outputs, keras.backend.floatx())
        if outputs.shape.rank == 1 or outputs.shape[-1] == 1:
            targets = tf.reshape(tf.cast(labels, outputs.dtype), tf.shape(outputs))
            values = keras.losses.binary_crossentropy(targets, outputs, logits, axis=[])
        else:
            values = keras.losses.sparse_categorical_crossentropy(labels, outputs, logits)
        return tf.reshape(values, [-1])

    def readout(self, outputs: tf.Tensor) -> tf.Tensor:
        import tensorflow as tf

        outputs = tf.reshape(tf.cast(outputs, tf.float32), [tf.shape(outputs)[0], -1])
        single = outputs.shape[1] == 1
        if not self.probabilities:
            return tf.concat([-outputs, outputs], 1) / 2 if single else outputs
        return tf.math.log(1e-30 + (tf.concat([1 - outputs, outputs], 1) if single else outputs))

    def read_predictions(self, outputs: np.ndarray, count: int) -> np.ndarray:
        shapes: list[tuple[int, ...]] = [(count, self.classes)]
        if outputs.shape not in shapes + ([(count, 1), (count,)] if self.classes == 2 else []):
            raise TrainerError(
                f"predict returned shape {outputs.shape} for {count} inputs. Expected "
                f"{shapes[0]}: a logit or a probability for each class."
            )
        outputs = outputs.reshape(count, -1)
        if outputs.shape[1] == 1:
            inside = ((outputs >= 0) & (outputs <= 1)).all()
            outputs = np.hstack([1 - outputs, outputs] if inside else [-outputs / 2, outputs / 2])
        return np.log(outputs + 1e-30) if _sum_to_one(outputs) else outputs

    def utility(self, readout: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(readout.argmax(1) == labels))


def gives_probabilities(model: keras.Model, x: np.ndarray) -> bool:
    """Whether the model ends in a softmax or a sigmoid."""
    import tensorflow as tf

    graph = tf.function(lambda batch: model(batch), autograph=False).get_concrete_function(x[:1])
    operation = graph.outputs[0].op
    while operation.type in _TRANSPARENT:
        operation = operation.inputs[0].op
    return operation.type in ("Softmax", "Sigmoid") or _sum_to_one(np.asarray(model(x[:8])))


def _sum_to_one(outputs: np.ndarray) -> bool:
    rows = outputs.reshape(len(outputs), -1)
    return rows.shape[1] > 1 and bool((rows >= 0).all()) and np.allclose(rows.sum(1), 1, atol=1e-3)
