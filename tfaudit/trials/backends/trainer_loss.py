"""The loss that a user's trainer is given. Keras 2 and 3."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

_FRAMEWORK = ("keras", "tf_keras", "tensorflow")


def per_example_loss(function: Any) -> Any:
    """Wraps `function(labels, outputs)` as a Keras loss that gives one value for each example.

    Keras's own `train_step` would sum those values, where its users count on a mean. So it gets
    the mean. With `compiled_mean` set, so does every step that calls the loss through `compile`.
    """
    import keras
    import tensorflow as tf

    class PerExampleLoss(keras.losses.Loss):
        """Remembers whether it was used."""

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
