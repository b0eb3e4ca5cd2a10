"""What a classifier's outputs mean, and the loss that fits them. Keras 2 and 3."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

import numpy as np

BLANK = -1
"""The label of a record that adds nothing: its loss is 0."""

_TRANSPARENT = ("Identity", "Cast", "Reshape", "Squeeze")
_FRAMEWORK = ("keras", "tf_keras", "tensorflow")


def gives_probabilities(model: Any, x: np.ndarray) -> bool:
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


def as_logits(outputs: Any, probabilities: bool) -> Any:
    """One logit for each class, in TensorFlow. A single output stands for class 1."""
    import tensorflow as tf

    outputs = tf.reshape(tf.cast(outputs, tf.float32), [tf.shape(outputs)[0], -1])
    single = outputs.shape[1] == 1
    if not probabilities:
        return tf.concat([-outputs, outputs], 1) / 2 if single else outputs
    return tf.math.log(1e-30 + (tf.concat([1 - outputs, outputs], 1) if single else outputs))


def predictions_as_logits(outputs: np.ndarray) -> np.ndarray:
    """The same for a predict function, of which only the values are known."""
    outputs = outputs.reshape(len(outputs), -1)
    if outputs.shape[1] == 1:
        inside = ((outputs >= 0) & (outputs <= 1)).all()
        outputs = np.hstack([1 - outputs, outputs] if inside else [-outputs / 2, outputs / 2])
    return np.log(outputs + 1e-30) if _sum_to_one(outputs) else outputs


def per_example_loss(function: Any) -> Any:
    """Wraps `function(labels, outputs)` as a Keras loss that gives one value for each example.

    Keras's own `train_step` would sum those values, where its users count on a mean. So it gets
    the mean. With `compiled_mean` set, so does every step that calls the loss through `compile`.
    """
    import keras
    import tensorflow as tf

    class PerExampleLoss(keras.losses.Loss):
        compiled_mean = was_called = False

        @tf.autograph.experimental.do_not_convert
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            values = super().__call__(*args, **kwargs)
            callers = _framework_callers(inspect.currentframe())
            compiled = any(_module(frame).endswith(".compile_utils") for frame in callers)
            if compiled and (self.compiled_mean or any(map(_sums_the_loss, callers))):
                return tf.reduce_mean(values)
            return values

        def call(self, labels: Any, outputs: Any) -> Any:
            PerExampleLoss.was_called = True  # On the class, since trainers copy losses.
            return function(labels, outputs)

    return PerExampleLoss(reduction="none", name="loss")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_framework(module: str) -> bool:
    return module.split(".")[0] in _FRAMEWORK


def _framework_callers(frame: FrameType | None) -> list[FrameType]:
    """The calls that led here, back to the last one in a user's code."""
    callers = []
    while frame and (frame := frame.f_back) and _in_framework(_module(frame)):
        callers.append(frame)
    return callers


def _sums_the_loss(frame: FrameType) -> bool:
    if frame.f_code.co_name != "train_step":
        return False
    if "minimize" not in frame.f_code.co_names:
        return True
    # Keras 2 hands the loss to the optimizer, and TF Privacy's take its values apart.
    optimizer = frame.f_locals["self"].optimizer
    kind = type(getattr(optimizer, "inner_optimizer", optimizer))
    names = ("minimize", "compute_gradients", "_compute_gradients", "_get_gradients")
    return all(_in_framework(getattr(kind, n).__module__) for n in names if hasattr(kind, n))


def cross_entropy(probabilities: bool) -> Any:
    """Cross-entropy on integer labels."""
    import keras
    import tensorflow as tf

    def loss(labels: Any, outputs: Any) -> Any:
        labels = tf.reshape(tf.cast(labels, tf.int32), [-1])
        known = tf.maximum(labels, 0)
        if outputs.shape.rank == 1 or outputs.shape[-1] == 1:
            targets = tf.reshape(tf.cast(known, outputs.dtype), tf.shape(outputs))
            values = keras.losses.binary_crossentropy(targets, outputs, not probabilities, axis=[])
        else:
            values = keras.losses.sparse_categorical_crossentropy(known, outputs, not probabilities)
        return tf.reshape(values, [-1]) * tf.cast(labels != BLANK, values.dtype)

    return per_example_loss(loss)
