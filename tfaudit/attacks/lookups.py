"""Tells whether a model reads its inputs as ids, of which an attack cannot make up new ones."""

import keras
import numpy as np
import tensorflow as tf

from tfaudit import internals

_LAYERS = (
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.CategoryEncoding,
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
)
_KEEP_VALUES = {
    *("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StopGradient"),
    *("StridedSlice", "Slice", "Split", "SplitV", "Unpack", "GatherV2", "Round", "Floor"),
}


def looks_inputs_up(model: keras.Model, x: np.ndarray) -> bool:
    """In one of Keras's layers, or in any code that computes with an input as a whole number.

    Bytes that are only cast back, as an image's are, are no ids.
    """
    if any(isinstance(layer, _LAYERS) for layer in internals.layers_in(model)):
        return True
    traced = tf.function(lambda batch: model(batch), autograph=False).get_concrete_function(x[:1])
    inputs = traced.inputs[:1]
    while inputs:
        tensor = inputs.pop()
        for user in tensor.consumers():
            if user.type in _KEEP_VALUES and user.inputs[0] is tensor:
                inputs += user.outputs
            elif tensor.dtype.is_integer and user.type != "Shape":
                return True
    return False
