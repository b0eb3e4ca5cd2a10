"""The convolutional front of a model, run on the batch as it is.

Vectorizing puts reshapes around every operation. They keep oneDNN from pairing a pooling with its
gradient, which is then 15 times slower. The layers here are known to treat examples apart, so
they need no vectorizing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfaudit.dp.gradients import group_norm
from tfaudit.dp.gradients.forms import Explicit, Form
from tfaudit.dp.gradients.rules import rule_for

_WEIGHTLESS = (
    layers.Activation,
    layers.AveragePooling2D,
    layers.LeakyReLU,
    layers.MaxPooling2D,
    layers.ReLU,
    layers.Rescaling,
)


def find_trunk(model: Any) -> list[Any]:
    """The unbranched run of known layers from the model's input to the last pooling in it."""
    sequential = type(model) is keras.Sequential
    if (
        not (sequential or type(model).__name__ == "Functional")
        or len(getattr(model, "inputs", ())) != 1
    ):
        return []
    chain, tip = [], model.inputs[0]
    for layer in model.layers:
        if not isinstance(layer, layers.InputLayer):
            if (
                not _is_known(layer)
                or model.layers.count(layer) > 1
                or not (sequential or layer.input is tip)
            ):
                break
            chain.append(layer)
            tip = layer.output
    while chain and type(chain[-1]) is not layers.MaxPooling2D:
        chain.pop()
    return chain if any(layer.trainable_weights for layer in chain) else []


def _is_known(layer: Any) -> bool:
    convolution = type(layer) is layers.Conv2D and layer.groups == 1 and rule_for(layer) is not None
    activation = getattr(layer, "activation", keras.activations.linear)
    return (
        (convolution or group_norm.applies(layer) or type(layer) in _WEIGHTLESS)
        and getattr(activation, "__module__", "").startswith("keras.")
        and getattr(layer, "data_format", "channels_last") == "channels_last"
        and layer.compute_dtype == "float32"
        and layer.activity_regularizer is None
    )


def run_trunk(
    trunk: Sequence[Any], value_of: Callable[[Any], tf.Tensor], inputs: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tuple[Any, Form]]]]:
    """The trunk's outputs, and a function from the gradient there to each variable's form."""
    marks: list[tuple[Any, Any, tf.Tensor]] = []  # (owner, the layer's input, watched tensor)
    h = tf.cast(inputs, tf.float32)
    with tf.GradientTape(watch_accessed_variables=False) as tape:

        def mark(owner: Any, tensor: tf.Tensor) -> tf.Tensor:
            tape.watch(tensor)
            marks.append((owner, h, tensor))
            return tensor

        for layer in trunk:
            if type(layer) is layers.Conv2D:
                z = layer.convolution_op(h, value_of(layer.kernel))
                h = layer.activation(
                    mark(layer, tf.nn.bias_add(z, value_of(layer.bias)) if layer.use_bias else z)
                )
            elif layer.weights:
                rows = [tf.shape(h)[0], 1, 1]
                copies = [
                    mark(w, tf.tile(value_of(w)[None, None], rows))
                    for w in (layer.gamma, layer.beta)
                ]
                h = group_norm.normalize(layer, h, *copies)
            else:
                h = layer(h)

    def backward(upstream: tf.Tensor) -> list[tuple[Any, Form]]:
        found: list[tuple[Any, Form]] = []
        gradients = tape.gradient(h, [watched for *_, watched in marks], upstream)
        for (owner, source, _), gradient in zip(marks, gradients, strict=True):
            if isinstance(owner, keras.Variable):
                found.append((owner, Explicit(gradient[:, 0])))
                continue
            found.append((owner.kernel, _describe(owner, source, gradient)))
            if owner.use_bias:
                found.append((owner.bias, Explicit(tf.reduce_sum(gradient, [1, 2]))))
        return found

    return h, backward


def _describe(layer: Any, inputs: tf.Tensor, gradients: tf.Tensor) -> Form:
    rule = rule_for(layer)
    assert rule is not None
    return tf.vectorized_map(
        lambda pair: rule.describe(layer, pair[0][None], pair[1][None]), (inputs, gradients)
    )
