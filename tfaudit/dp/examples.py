"""What `fit` is given, as arrays with one row for each example."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.data.datasets import to_arrays
from tfaudit.errors import SettingError, require_number


class Examples(NamedTuple):
    """Nests of arrays. Labels and weights may be None."""

    x: Any
    y: Any
    sample_weight: Any

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(tf.nest.flatten(self.x)[0])

    def map(self, function: Any) -> "Examples":
        return tf.nest.map_structure(lambda part: None if part is None else function(part), self)

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        """Holds the last records out, as Keras does."""
        require_number("validation_split", fraction, below=1)
        kept = int(self.count * (1 - fraction))
        return self.map(lambda part: part[:kept]), self.map(lambda part: part[kept:])

    def with_class_weights(self, class_weight: dict[int, float]) -> "Examples":
        if self.sample_weight is not None or not isinstance(self.y, np.ndarray):
            raise SettingError("class_weight needs a single output, and no sample_weight.")
        labels = self.y.argmax(-1) if self.y.ndim > 1 and self.y.shape[-1] > 1 else self.y
        labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
        weights = np.ones(labels.shape, np.float32)
        for label, weight in class_weight.items():
            weights[labels == int(label)] = weight
        return self._replace(sample_weight=weights)


def gather_examples(
    model: keras.Model, x: Any, y: Any, sample_weight: Any
) -> tuple[Examples, int | None]:
    """The examples, and the batch size of the tf.data set if they came from one."""
    batch_size = None
    if isinstance(x, tf.data.Dataset):
        if y is not None or sample_weight is not None:
            raise SettingError("A tf.data set brings its own labels and weights: pass only x.")
        inputs = getattr(model, "inputs", None)
        parts, batch_size = to_arrays(
            x, len(inputs[0].shape) if inputs and len(inputs) == 1 else None
        )
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(parts)
    examples = Examples(x, y, sample_weight).map(_as_array)
    lengths = {len(part) for part in tf.nest.flatten(examples) if part is not None}
    if len(lengths) != 1 or x is None:
        raise SettingError(
            f"Inputs, labels and weights must be equally many, not {sorted(lengths)}."
        )
    return examples, batch_size


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values) if hasattr(values, "shape") else np.zeros(())
    if not array.ndim:
        raise SettingError(
            f"fit draws its own batches, so it takes arrays or a tf.data set, "
            f"not {type(values).__name__}."
        )
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array
