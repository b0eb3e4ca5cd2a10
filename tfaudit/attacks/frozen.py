"""Transfer learning: the frozen front of a model, and inputs that reach given features."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp.devices import survey
from tfaudit.dp.layers import seed_states

_REACH_STEPS = 300
_REACHED = 0.3  # A lower cosine with the wanted features gets a second attempt.
_QUIET_RECORDS = 4096


class FrozenSplit(NamedTuple):
    """A model as frozen, deterministic layers and the trainable rest. They share its weights."""

    front: keras.Model
    head: keras.Model

    def embed(self, inputs: np.ndarray) -> np.ndarray:
        if not len(inputs):
            return np.zeros((0, *self.head.inputs[0].shape[1:]), np.float32)
        batches = (inputs[at : at + 256] for at in range(0, len(inputs), 256))
        return np.concatenate([np.asarray(self.front(batch), np.float32) for batch in batches])

    def reach(
        self, wanted: np.ndarray, like: np.ndarray, valid_range: tuple[float, float] | None
    ) -> np.ndarray:
        """Inputs whose features come close to these quiet ones, or are quiet in their own way.

        They start from noise shaped like the data, and never from a record.
        """
        centre, spread = like[:256].mean(), like[:256].std()
        noise = spread * np.random.default_rng(0).normal(size=(len(wanted), *like.shape[1:]))

        def distance(reached: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum((reached - wanted) ** 2)

        inputs = self._descend(distance, centre + noise / 10, spread / 2, valid_range)
        reached, norms = self._flat(inputs), np.linalg.norm(wanted, axis=1)
        missed = np.sum(reached * wanted, 1) < _REACHED * norms * np.linalg.norm(reached, axis=1)
        missed |= ~reached.any(1)
        if missed.any():
            # After a ReLU most directions are out of reach, and the nearest point is no poison at
            # all. Look for what the direction stood for: long features that the data ignores.
            data = tf.constant(self._flat(like[:: len(like) // _QUIET_RECORDS + 1]))

            def loudness(reached: tf.Tensor) -> tf.Tensor:
                length = tf.math.log(tf.reduce_sum(reached**2, 1) + 1e-12)
                heard = tf.reduce_mean(tf.matmul(reached, data, transpose_b=True) ** 2, 1)
                astray = length - 2 * np.log(norms[missed])
                return tf.reduce_sum(tf.math.log(heard + 1e-12) - length + astray**2)

            starts = centre + noise[missed]
            inputs[missed] = self._descend(loudness, starts, spread / 2, valid_range)
        return inputs

    def _flat(self, inputs: np.ndarray) -> np.ndarray:
        return self.embed(inputs).reshape(len(inputs), -1)

    def _descend(
        self,
        loss: Callable[[tf.Tensor], tf.Tensor],
        start: np.ndarray,
        rate: float,
        valid_range: tuple[float, float] | None,
    ) -> np.ndarray:
        inputs = tf.Variable(start.astype(np.float32))
        schedule = keras.optimizers.schedules.CosineDecay(float(rate), _REACH_STEPS)
        adam = keras.optimizers.Adam(schedule)
        adam.build([inputs])

        @tf.function(autograph=False)
        def improve() -> None:
            with tf.GradientTape() as tape:
                reached = tf.reshape(self.front(inputs), [len(start), -1])
                value = loss(tf.cast(reached, tf.float32))
            adam.apply([tape.gradient(value, inputs)], [inputs])
            if valid_range:
                inputs.assign(tf.clip_by_value(inputs, *valid_range))

        for _ in range(_REACH_STEPS):
            improve()
        return inputs.numpy()


def split_frozen(model: keras.Model) -> FrozenSplit | None:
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
    if not same or len(front.outputs) != 1 or front.trainable_weights:
        return None
    # A layer may draw at random without a seed of its own.
    blank = np.zeros((1, *(side or 1 for side in front.inputs[0].shape[1:])), np.float32)
    found = survey(front, lambda x: front(x, training=True), blank)
    return None if found.is_random or found.problems else FrozenSplit(front, head)


def build_head(build_model: Callable[[], keras.Model]) -> keras.Model:
    split = split_frozen(build_model())
    assert split is not None
    return split.head
