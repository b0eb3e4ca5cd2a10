"""What decides, besides a builder's own code, which model it builds. Keras 2 and 3."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tfaudit import internals


class KerasSettings(NamedTuple):
    """Keras's global defaults, which every layer reads as it is built."""

    floatx: str
    epsilon: float
    image_data_format: str
    dtype_policy: str

    @classmethod
    def current(cls) -> KerasSettings:
        import keras

        backend, policy = keras.backend, keras.mixed_precision.global_policy()
        return cls(backend.floatx(), backend.epsilon(), backend.image_data_format(), policy.name)

    def apply(self) -> None:
        import keras

        if self != self.current():
            keras.backend.set_floatx(self.floatx)
            keras.backend.set_epsilon(self.epsilon)
            keras.backend.set_image_data_format(self.image_data_format)
            keras.mixed_precision.set_global_policy(self.dtype_policy)


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Sets aside, for a while, whatever the user's code has set."""
    theirs = KerasSettings.current()
    KerasSettings("float32", 1e-7, "channels_last", "float32").apply()
    try:
        yield
    finally:
        theirs.apply()


class CustomObjects(dict[str, Any]):
    """Only those that can travel reach a worker. A registry holds much that the model never
    uses, and Keras names any that it misses."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        packed = {}
        for name, value in self.items():
            with contextlib.suppress(Exception):
                packed[name] = cloudpickle.dumps(value)
        return _unpack, (packed,)


def _unpack(packed: dict[str, bytes]) -> CustomObjects:
    objects = CustomObjects()
    for name, data in packed.items():
        with contextlib.suppress(Exception):
            objects[name] = pickle.loads(data)
    return objects


@dataclasses.dataclass(frozen=True)
class KerasState:
    """Keras's global state in the process that started the audit.

    Attributes:
        registered: classes and functions that `register_keras_serializable` has seen.
        scoped: those of an open `custom_object_scope`.
        unsafe_loading: whether the user has let saved `Lambda` layers load.
    """

    settings: KerasSettings
    registered: CustomObjects = dataclasses.field(default_factory=CustomObjects)
    scoped: CustomObjects = dataclasses.field(default_factory=CustomObjects)
    unsafe_loading: bool = False

    @classmethod
    def current(cls) -> KerasState:
        """Keras 3 only."""
        import keras

        scoped, unsafe_loading = internals.loading_state()
        registered = CustomObjects(keras.saving.get_custom_objects())
        return cls(KerasSettings.current(), registered, CustomObjects(scoped), unsafe_loading)

    def apply(self) -> None:
        """Call it before each build: `clear_session` forgets most of this."""
        import keras

        self.settings.apply()
        keras.utils.get_custom_objects().update(self.registered)
        if self.scoped:
            keras.utils.custom_object_scope(self.scoped).__enter__()
        if self.unsafe_loading:
            keras.config.enable_unsafe_deserialization()


class Likeness(NamedTuple):
    """Enough of a model to tell whether another process built the same one.

    Attributes:
        layers: None where Keras's version may differ, and with it the layers inside layers.
        outputs: on `inputs`. None for a model whose outputs are random.
    """

    layers: list[str] | None
    inputs: np.ndarray
    outputs: np.ndarray | None

    @classmethod
    def of(cls, model: Any, inputs: np.ndarray, same_keras: bool = True) -> Likeness:
        first, second = _outputs(model, inputs), _outputs(model, inputs)
        repeatable = np.array_equal(first, second)
        return cls(_layers(model) if same_keras else None, inputs, first if repeatable else None)

    def difference(self, model: Any) -> str | None:
        """`model` must hold the same weights."""
        if self.layers is not None:
            for wanted, built in zip_longest(self.layers, _layers(model), fillvalue="nothing"):
                if wanted != built:
                    return f"it has {built} in place of {wanted}"
        if self.outputs is not None:
            outputs = _outputs(model, self.inputs)
            # Wide enough for another device's rounding in half precision.
            slack = 0.03 * np.abs(self.outputs).max() + 1e-4
            if outputs.shape != self.outputs.shape or not np.allclose(
                outputs, self.outputs, rtol=0, atol=slack
            ):
                return "the same weights give other outputs"
        return None


def _outputs(model: Any, inputs: np.ndarray) -> np.ndarray:
    return np.asarray(model(inputs, training=False)).astype(float)


def _layers(model: Any) -> list[str]:
    """Each layer's class, and what acts only in training, which outputs do not show."""
    return [
        type(layer).__name__
        + f"({layer.dtype_policy.name}, {len(layer.trainable_weights)} trainable"
        + "".join(
            f", {name}={value}"
            for name in ("rate", "stddev", "dropout")
            if isinstance(value := getattr(layer, name, None), float)
        )
        + ")"
        for layer in internals.layers_in(model)
    ]
