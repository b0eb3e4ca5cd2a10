"""What `fit` is given, as arrays with one row for each example."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.data.datasets import to_arrays
from tfaudit.errors import SettingError, require_number


class Examples(NamedTuple):
    """Nests of arrays. All but `x` may be None.

    Attributes:
        share: of the clip norm, for each example.
        lengths: for each padded array, by its place among the first three, every row's own length.
    """

    x: Any
    y: Any = None
    sample_weight: Any = None
    share: Any = None
    lengths: Any = None

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(tf.nest.flatten(self.x)[0])

    @property
    def for_keras(self) -> Any:
        return keras.utils.pack_x_y_sample_weight(self.x, self.y, self.sample_weight)

    def map(self, function: Callable[[np.ndarray], Any]) -> "Examples":
        return tf.nest.map_structure(lambda part: None if part is None else function(part), self)

    def take(self, rows: Any) -> "Examples":
        return self.map(lambda part: part[rows])

    def as_tensors(self) -> dict[str, Any]:
        tensors = self.map(tf.convert_to_tensor)._asdict()
        return {name: part for name, part in tensors.items() if part is not None}

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        """Holds the last records out, as Keras does."""
        require_number("validation_split", fraction, below=1)
        kept = int(self.count * (1 - fraction))
        return self.take(slice(kept)), self.take(slice(kept, None))

    def with_class_weights(self, class_weight: dict[int, float]) -> "Examples":
        """Clipping would cancel the weights, so a lighter class also gets a lower clip norm."""
        if self.sample_weight is not None or not isinstance(self.y, np.ndarray):
            raise SettingError("class_weight needs a single output, and no sample_weight.")
        labels = self.y.argmax(-1) if self.y.ndim > 1 and self.y.shape[-1] > 1 else self.y
        labels = np.rint(labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels)
        weights = np.ones(labels.shape, np.float32)
        for label, weight in class_weight.items():
            require_number(f"class_weight[{label!r}]", weight, zero=True)
            weights[labels == int(label)] = weight
        # Classes that are not named weigh 1. The heaviest must not depend on which ones occur.
        classes = self.y.shape[-1] if self.y.ndim > 1 and self.y.shape[-1] > 1 else 2
        unnamed = set(range(max(classes, *map(int, class_weight)))) - set(map(int, class_weight))
        heaviest = max(*class_weight.values(), 1.0 if unnamed else 0.0) or 1.0
        share = np.minimum(weights.reshape(len(weights), -1).max(1) / np.float32(heaviest), 1)
        return self._replace(sample_weight=weights, share=share)


def unpadded(example: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The inputs, labels and weights of a batch of one. Padding depends on the other records."""
    parts = tuple(example.get(name) for name in ("x", "y", "sample_weight"))
    flat = tf.nest.flatten(parts)
    for place, length in example.get("lengths", {}).items():
        flat[int(place)] = flat[int(place)][:, : length[0]]
    return tf.nest.pack_sequence_as(parts, flat)


def gather_examples(
    model: keras.Model, x: Any, y: Any, sample_weight: Any
) -> tuple[Examples, int | None]:
    """The examples, and the batch size of the tf.data set if they came from one."""
    inputs, outputs = (getattr(model, name, None) or [] for name in ("inputs", "outputs"))
    batch_size, lengths = None, None
    if isinstance(x, tf.data.Dataset):
        if y is not None or sample_weight is not None:
            raise SettingError("A tf.data set brings its own labels and weights: pass only x.")
        shape = inputs[0].shape if len(inputs) == 1 else None
        parts, batch_size, lengths = to_arrays(x, shape, any_length=True)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(parts)
    examples = Examples(
        _as_arrays(x, len(inputs)),
        _as_arrays(y, len(outputs)),
        _as_arrays(sample_weight, len(outputs)),
        lengths=lengths or None,
    )
    counts = {len(part) for part in tf.nest.flatten(examples) if part is not None}
    if len(counts) != 1 or x is None:
        raise SettingError(
            f"Inputs, labels and weights must be equally many, not {sorted(counts)}."
        )
    return examples, batch_size


def _as_arrays(values: Any, expected: int) -> Any:
    """A list holds one array for each of the `expected` inputs or outputs, or else the records."""
    if isinstance(values, dict):
        return {name: _as_arrays(part, 0) for name, part in values.items()}
    if isinstance(values, (list, tuple)) and values:
        if hasattr(values[0], "shape") and np.ndim(values[0]):
            nested = expected != 1 or len(values) == 1
        else:
            several = len(values) == expected > 1 and not np.isscalar(values[0])
            nested = several or any(part is None or isinstance(part, dict) for part in values[:1])
        if nested:
            parts = [_as_arrays(part, 0) for part in values]
            return parts if isinstance(values, list) else tuple(parts)
    return None if values is None else _as_array(values)


def _as_array(values: Any) -> np.ndarray:
    sized = hasattr(values, "shape") or isinstance(values, (list, tuple, range))
    try:
        if hasattr(values, "isna") and values.isna().to_numpy().any():  # pandas has its own NA.
            values = values.to_numpy(object, na_value=np.nan)
        array = np.asarray(values) if sized else np.zeros(())
        text = array.dtype == object and any(isinstance(v, (str, bytes)) for v in array.flat)
        if array.ndim and array.dtype.kind in "fO" and not text:
            return array.astype(keras.config.floatx(), copy=False)
    except (TypeError, ValueError) as error:
        raise SettingError(f"The data is not one array of numbers or of text: {error}") from None
    if not array.ndim or array.dtype.kind not in "biucUSO":
        raise SettingError(
            f"fit draws its own batches, so it takes arrays of numbers or text, or a tf.data set, "
            f"not {type(values).__name__}{f' of {array.dtype}' if array.ndim else ''}."
        )
    for place, value in np.ndenumerate(array if text else ()):
        if not isinstance(value, (str, bytes)):
            raise SettingError(
                f"Among text, the value at {list(place)} is {value!r}. Fill in missing text, and "
                "pass text and numbers as separate inputs."
            )
    return array.astype(object) if array.dtype.kind in "US" else array
