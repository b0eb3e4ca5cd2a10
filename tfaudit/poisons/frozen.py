"""Transfer learning: the frozen front of a model, and inputs that reach given features."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp.per_example import seed_states

_REACH_STEPS = 300


class Split(NamedTuple):
    """A model as frozen, deterministic layers and the trainable rest. They share its weights."""

    front: keras.Model
    head: keras.Model

    def embed(self, inputs: np.ndarray) -> np.ndarray:
        if not len(inputs):
            return np.zeros((0, *self.head.inputs[0].shape[1:]), np.float32)
        batches = (inputs[at : at + 256] for at in range(0, len(inputs), 256))
        return np.concatenate([np.asarray(self.front(batch), np.float32) for batch in batches])

    def reach(
        self, features: np.ndarray, like: np.ndarray, valid_range: tuple[float, float] | None
    ) -> np.ndarray:
        """Inputs whose features come close to these, by Adam from noise shaped like the data."""
        sample = like[:256]
        noise = np.random.default_rng(0).normal(size=(len(features), *like.shape[1:]))
        inputs = tf.Variable((sample.mean() + sample.std() * noise / 10).astype(np.float32))
        rate = keras.optimizers.schedules.CosineDecay(float(sample.std()) / 2, _REACH_STEPS)
        adam = keras.optimizers.Adam(rate)
        adam.build([inputs])

        @tf.function(autograph=False)
        def improve() -> None:
            with tf.GradientTape() as tape:
                reached = tf.reshape(self.front(inputs), features.shape)
                distance = tf.reduce_sum((tf.cast(reached, tf.float32) - features) ** 2)
            adam.apply([tape.gradient(distance, inputs)], [inputs])
            if valid_range:
                inputs.assign(tf.clip_by_value(inputs, *valid_range))

        for _ in range(_REACH_STEPS):
            improve()
        return inputs.numpy()


def split_frozen(model: keras.Model) -> Split | None:
    """None unless all the data flows through frozen weights before it meets a trainable one."""
    layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    varies = [bool(layer.trainable_weights or seed_states(layer)) for layer in layers]
    cut = varies.index(True) if any(varies) else 0
    masks = any(getattr(layer, "mask_zero", False) for layer in layers[:cut])
    if masks or not any(layer.weights for layer in layers[:cut]):
        return None
    try:
        if isinstance(model, keras.Sequential):
            front = keras.Sequential([keras.Input(model.inputs[0].shape[1:]), *layers[:cut]])
            head = keras.Sequential([keras.Input(front.outputs[0].shape[1:]), *layers[cut:]])
        else:
            front = keras.Model(model.input, layers[cut].input)
            head = keras.Model(layers[cut].input, model.output)
    except (AttributeError, ValueError):  # Subclassed, or something bypasses the cut.
        return None
    same = list(map(id, head.trainable_variables)) == list(map(id, model.trainable_variables))
    return (
        Split(front, head)
        if same and len(front.outputs) == 1 and not front.trainable_weights
        else None
    )


def build_head(build_model: Callable[[], keras.Model]) -> keras.Model:
    split = split_frozen(build_model())
    assert split is not None
    return split.head
