"""Sees through the layers with which a model scales its inputs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import keras


class Scaling(NamedTuple):
    """Each value of a flat input becomes (value − `centre`) · `scale`."""

    centre: np.ndarray
    scale: np.ndarray

    def __call__(self, flat: np.ndarray | float) -> np.ndarray:
        return ((flat - self.centre) * self.scale).astype(np.float32)

    def undo(self, scaled: np.ndarray) -> np.ndarray:
        return (scaled / self.scale + self.centre).astype(np.float32)


def leading_scaling(model: "keras.Model", x: np.ndarray) -> Scaling | None:
    """Of the Rescaling and Normalization layers in front, if nothing else there is frozen."""
    import keras

    layers = keras.layers
    scalers, leading = (layers.Rescaling, layers.Normalization), []
    for layer in model.layers:
        if isinstance(layer, (*scalers, layers.Flatten, layers.Reshape)):
            leading.append(layer)
        elif layer.weights and not layer.trainable_weights:
            return None
        elif not isinstance(layer, layers.InputLayer):
            break
    if not any(isinstance(layer, scalers) for layer in leading):
        return None
    step = np.ptp(x, axis=0) + 1  # As wide as the data, so that rounding does not matter.
    probes = outputs = np.stack([x[0], x[0] + step])
    try:
        for layer in leading:
            outputs = layer(outputs)
        (first, _), (low, high) = (np.reshape(p, (2, step.size)) for p in (probes, outputs))
    except (ValueError, TypeError):  # They do not follow each other, so this is another model.
        return None
    scale = (high - low).astype(np.float32) / step.ravel()
    return Scaling(first - low / scale, scale) if np.all(scale > 0) else None
