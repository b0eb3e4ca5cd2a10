"""The built-in models. They also build under Keras 2, in a trainer's own environment."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfaudit.errors import SettingError, require_choice

if TYPE_CHECKING:
    import keras

MODELS = ("lr", "fnn", "cnn")
Builder = Callable[[], "keras.Model"]


def require_source(name: str, text: str) -> None:
    if text not in MODELS and not text.endswith(".keras") and ".py:" not in text:
        raise SettingError(
            f"{name} must be {', '.join(MODELS)}, FILE.keras or FILE.py:FUNCTION, not {text!r}."
        )


def model_builder(
    kind: str,
    input_shape: tuple[int, ...],
    classes: int,
    frozen: str | os.PathLike[str] | None = None,
) -> Builder:
    """A function that builds one of the paper's models, for `audit`. All output logits.

    Args:
        kind: "lr" (logistic regression), "fnn" (one hidden layer of 32) or "cnn".
        frozen: the path of a .keras model to put in front, frozen.
    """
    require_choice("model", kind, MODELS)
    frozen = os.path.abspath(frozen) if frozen else None
    builder = functools.partial(build_model, kind, tuple(input_shape), classes, frozen)
    builder.__name__ = kind  # type: ignore[attr-defined]
    return builder


def build_model(
    kind: str, input_shape: tuple[int, ...], classes: int, frozen: str | None
) -> keras.Model:
    import keras

    layers, start = keras.layers, {"kernel_initializer": "glorot_normal"}
    stack = [keras.Input(input_shape)]
    if frozen is not None:
        stack.append(load_model(frozen))
        stack[-1].trainable = False
        input_shape = stack[-1].compute_output_shape((None, *input_shape))[1:]
    if kind == "cnn":
        if len(input_shape) != 3 or min(input_shape[:2]) < 6:
            raise SettingError(
                f"The cnn needs images of at least 6×6×1, not inputs of shape {input_shape}."
            )
        large = min(input_shape[:2]) >= 13
        stack += [
            layers.Conv2D(16, 8, 2, "same", activation="tanh", **start),
            layers.MaxPooling2D(2, 1),
            layers.Conv2D(
                32, 4, 2 if large else 1, "valid" if large else "same", activation="tanh", **start
            ),
            layers.MaxPooling2D(2, 1),
        ]
    stack.append(layers.Flatten())
    if kind != "lr":
        stack.append(layers.Dense(32, "tanh" if kind == "cnn" else "relu", **start))
    return keras.Sequential([*stack, layers.Dense(classes, **start)])


def load_model(path: str) -> keras.Model:
    import keras

    return keras.models.load_model(path, compile=False)


def build_plain(build: Builder) -> keras.Model:
    """What `build` makes, without the wrapper of `make_private`: a trainer brings its own."""
    model = build()
    wrapped = any(kind.__name__ == "PrivateModel" for kind in type(model).__mro__)
    return model.model if wrapped else model
