"""Checks a model against its data, and packs both for whoever trains."""

import contextlib
import functools
import importlib
import math
import os
import random
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tfaudit import models
from tfaudit.attacks.base import AttackerView
from tfaudit.audits.settings import Settings
from tfaudit.data.records import Records
from tfaudit.errors import SettingError
from tfaudit.models import Builder
from tfaudit.tasks.classification import Classification, gives_probabilities
from tfaudit.trials.backends.initializers import on_new_variable
from tfaudit.trials.backends.keras_state import KerasState, Likeness
from tfaudit.trials.functions import FileFunction, explained, loaded
from tfaudit.trials.jobs import TrainingSetup

if TYPE_CHECKING:
    import keras

MAX_WEIGHTS = 100_000_000
ModelSource = Builder | str | os.PathLike[str] | None
_TOO_LARGE = f"The model is past the limit of {MAX_WEIGHTS:,} weights."


def resolve_builder(
    build_model: ModelSource, records: Records, python: str | None
) -> Builder | None:
    """A function without arguments, from one, a model's name, FILE.py:FUNCTION or FILE.keras."""
    if isinstance(build_model, (str, os.PathLike)):
        text = os.fspath(build_model)
        models.require_source("build_model", text)
        if text in models.MODELS:
            return models.model_builder(text, records.x.shape[1:], len(records.classes))
        if not text.endswith(".keras"):
            return FileFunction.parse(text)
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
            raise SettingError(f"There is no model file {text}.")
        return functools.partial(models.load_model, path)
    if hasattr(build_model, "get_weights") or not (build_model is None or callable(build_model)):
        raise SettingError(
            f"build_model must be a function that builds a model, not {type(build_model).__name__}."
        )
    portable = (
        isinstance(build_model, FileFunction)
        or getattr(build_model, "func", None) is models.build_model
    )
    return FileFunction.of(build_model) if python and build_model and not portable else build_model


def prepare(
    build_model: Builder | None, records: Records, settings: Settings
) -> tuple[AttackerView, TrainingSetup]:
    """What the attacker works on, and what the trainer gets."""
    trainer = settings.trainer
    if build_model is None:
        task = Classification(len(records.classes))
        view = AttackerView(records.x, records.y, records.classes, task=task)
        return view, TrainingSetup(view.x, view.y, task, trainer=trainer)

    from tfaudit.attacks import frozen
    from tfaudit.dp.validation import validate_model

    # Tells Keras how to load a saved PrivateModel.
    importlib.import_module("tfaudit.dp.keras.model")
    with seeded(settings.seed):
        with explained("The model cannot be built"):
            loaded(build_model)  # Its file may change Keras's settings.
        state = KerasState.current()
        build_model = functools.partial(models.build_plain, build_model)
        with _weights_limited():
            model, width = _build(build_model, records.x)
    if settings.python:  # Classes do not travel to another environment.
        state = KerasState(state.settings, unsafe_loading=state.unsafe_loading)
    if trainer is None:
        validate_model(model)
    elif settings.neighbours.blanks:
        _require_silent_blanks(model, records.x)
    y, classes = _fit_labels(records, max(width, 2))
    task = Classification(len(classes), gives_probabilities(model, records.x))
    view = AttackerView(records.x, y, classes, model, frozen.split_frozen(model), task)
    x = records.x
    if trainer is None and view.split:
        # Frozen layers run once, not in every step of every trial.
        x, model = view.features, view.split.head
        build_model = functools.partial(frozen.build_head, build_model)
    likeness = Likeness.of(model, x[:2], same_keras=not settings.python)
    weights = model.get_weights()
    return view, TrainingSetup(x, y, task, build_model, weights, trainer, state, likeness)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras seeds its initializers from Python's generator. The caller's state is put back."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


@contextlib.contextmanager
def _weights_limited() -> Iterator[None]:
    """Stops a build before it allocates the weight that passes the limit."""
    count = 0

    def require_room(_variable: object, _initializer: object, shape: Iterable[int] | None) -> None:
        nonlocal count
        count += math.prod(int(size or 0) for size in (() if shape is None else shape))
        if count > MAX_WEIGHTS:
            raise SettingError(_TOO_LARGE)

    try:
        with on_new_variable(require_room):
            yield
    finally:
        if count > MAX_WEIGHTS:  # Keras rewords some errors, and swallows others.
            raise SettingError(_TOO_LARGE) from None


def _build(build_model: Builder, x: np.ndarray) -> tuple["keras.Model", int]:
    """The model, and how many outputs it has."""
    import keras

    with explained("The model cannot be built"):
        model = build_model()
    if not isinstance(model, keras.Model):
        raise SettingError(
            f"The model's builder returned {type(model).__name__}, not a Keras model."
        )
    with explained(f"The model does not take records of shape {x.shape[1:]}"):
        output = model(x[:2])
    if not hasattr(output, "shape") or len(output.shape) not in (1, 2):
        raise SettingError("An audited model must give one row of class outputs for each record.")
    if not model.trainable_variables:
        raise SettingError("The model has no trainable weights.")
    if model.count_params() > MAX_WEIGHTS:
        raise SettingError(_TOO_LARGE)
    return model, output.shape[1] if len(output.shape) == 2 else 1


def _require_silent_blanks(model: "keras.Model", x: np.ndarray) -> None:
    """Under `add`, a trainer is given zeros whose loss is 0. They must have no gradient at all."""
    outputs_at_zero = np.asarray(model(np.zeros_like(x[:1])), float)
    if model.losses or not np.isfinite(outputs_at_zero).all():
        why = "has regularizers" if model.losses else "gives NaN on an input of zeros"
        raise SettingError(
            f"The model {why}, so a trainer cannot be given a record that adds nothing. Use "
            "neighbours=replace, and state any claim as the replace-one ε."
        )


def _fit_labels(records: Records, width: int) -> tuple[np.ndarray, tuple[object, ...]]:
    """Labels as positions among the model's outputs, and each output's name."""
    names = records.classes
    if len(names) == width:
        return records.y, names
    if all(isinstance(name, int) and 0 <= name < width for name in names):
        return np.array(names, np.int32)[records.y], tuple(range(width))
    if len(names) < width:
        return records.y, (*names, *(f"output {index}" for index in range(len(names), width)))
    raise SettingError(
        f"The data has {len(names)} classes, but the model tells only {width} apart."
    )
