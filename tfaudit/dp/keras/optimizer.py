"""The DP optimizer, and the private step for training loops of your own."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp import noise
from tfaudit.dp.keras.ledger import OWN_LOOP, mark_unknown
from tfaudit.dp.step import Batch, Mechanism, PrivateStep
from tfaudit.dp.updates import InPlace, replica
from tfaudit.errors import SettingError, require_count, require_number

_LARGEST_DEFAULT_CHUNK = 320
_SETTINGS = ("l2_norm_clip", "noise_multiplier")


class _Randomness:
    """Holds what must never be saved. Keras and checkpoints skip plain objects.

    A loop of the user's own is traced once, so it reads its step and its settings from variables.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self.loop_secret = noise.draw_secret(self.generator(0))
        with tf.init_scope():
            options = {"trainable": False, "aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA}
            self.loop_steps = tf.Variable(0, dtype=tf.int64, **options)
            self.loop_settings = {name: tf.Variable(math.nan, **options) for name in _SETTINGS}

    def generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(None if self._seed is None else [self._seed, stream])


@keras.saving.register_keras_serializable("tfaudit")
class DPOptimizer(keras.optimizers.Optimizer):
    """Gives any Keras optimizer clipped and noised gradients, and takes no others.

    Args:
        optimizer: the Keras optimizer, or its name, that applies them.
        l2_norm_clip: the bound C on each example's gradient.
        noise_multiplier: the noise on the clipped sum has standard deviation this times C.
            Leave it out to let `fit(target_epsilon=…)` set it.
        seed: for tests only. Whoever knows it can take the noise out again. Without it, noise
            and batches come from the operating system, whatever other seeds are set.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer | str,
        l2_norm_clip: float,
        noise_multiplier: float | None = None,
        seed: int | None = None,
    ) -> None:
        if seed is not None:
            require_count("seed", seed, least=0)
        inner = keras.optimizers.get(optimizer)
        if isinstance(inner, keras.optimizers.LossScaleOptimizer):
            inner = inner.inner_optimizer  # It would divide by a scale that was never applied.
        if inner is None or isinstance(inner, DPOptimizer) or inner.loss_scale_factor:
            raise SettingError(
                "DPOptimizer wraps one ordinary Keras optimizer, without loss scaling."
            )
        super().__init__(learning_rate=0.0, name="dp_optimizer")
        for option in inner.get_config().keys() - {"name"}:  # They are the inner optimizer's.
            self.__dict__.pop(option, None)
        self.inner_optimizer = inner
        self.randomness = _Randomness(seed)
        self.l2_norm_clip = l2_norm_clip
        self.noise_multiplier = noise_multiplier

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "inner_optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A new clip norm or noise multiplier holds from the next step on."""
        inner = vars(self).get("inner_optimizer")
        if name in _SETTINGS and (value is not None or name == "l2_norm_clip"):
            require_number(name, value, zero=name == "noise_multiplier")
            value = float(value)
            with tf.init_scope():
                self.randomness.loop_settings[name].assign(value)
        if inner is not None and name not in vars(self) and name in vars(inner) and name[0] != "_":
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def exclude_from_weight_decay(self, *args: Any, **kwargs: Any) -> None:
        self.inner_optimizer.exclude_from_weight_decay(*args, **kwargs)

    def build(self, variables: list[Any]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        self.built = True

    def apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SettingError(
            "DPOptimizer takes no ordinary gradients: once summed, they cannot be clipped per "
            "example. Compile it into tfaudit.make_private(model), or call tfaudit.private_step."
        )

    apply_gradients = stateless_apply = update_step = apply

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    @property
    def variables(self) -> list[Any]:
        return self.inner_optimizer.variables

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self.inner_optimizer.set_weights(weights)

    def finalize_variable_values(self, var_list: list[Any]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        return {
            "optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "l2_norm_clip": self.l2_norm_clip,
            "noise_multiplier": self.noise_multiplier,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "DPOptimizer":
        inner = keras.optimizers.deserialize(config["optimizer"], custom_objects)
        return cls(**{**config, "optimizer": inner})


@tf.autograph.experimental.do_not_convert
def private_step(
    model: keras.Model,
    optimizer: DPOptimizer,
    loss: Callable[..., tf.Tensor],
    batch: Any,
    *,
    batch_size: int,
    chunk_size: int | None = None,
) -> None:
    """One step of DP-SGD, in place of a GradientTape block and `apply_gradients`.

    Call it inside `tf.function`, or it is traced anew each time.

    Args:
        loss: what you would compute under the tape. It is called as `loss(*batch)` on batches
            of one example, and calls the model itself. Leave `model.losses` out: they are added.
        batch: a tuple of tensors, or of nests of tensors, with examples on the first axis.
        batch_size: the expected batch size, which is the divisor whatever was drawn.
        chunk_size: how many examples are in memory at once.
    """
    if not isinstance(optimizer, DPOptimizer) or optimizer.noise_multiplier is None:
        raise SettingError("private_step needs a DPOptimizer with a noise_multiplier.")
    require_count("batch_size", batch_size)
    if chunk_size is None:
        chunk_size = min(batch_size + 2 * math.isqrt(batch_size), _LARGEST_DEFAULT_CHUNK)
    require_count("chunk_size", chunk_size)
    if not model.built:
        raise SettingError("The model is not built yet. Call it once on an example.")
    parts = tf.nest.map_structure(
        tf.convert_to_tensor, batch if isinstance(batch, tuple) else (batch,)
    )
    size = tf.shape(tf.nest.flatten(parts)[0])[0]
    # One row of padding, so that even an empty batch has something to gather.
    padded = tf.nest.map_structure(
        lambda p: tf.pad(p, [[0, 1]] + [[0, 0]] * (p.shape.rank - 1)), parts
    )

    def fetch(positions: tf.Tensor) -> tuple[Any, tf.Tensor]:
        examples = tf.nest.map_structure(lambda part: tf.gather(part, positions), padded)
        return examples, positions >= 0

    mark_unknown(model, OWN_LOOP)
    randomness, (index, _) = optimizer.randomness, replica()
    step = PrivateStep(model, lambda examples: loss(*examples), chunk_size, xla=True)
    mechanism = Mechanism.of(batch_size=batch_size, **randomness.loop_settings)
    secret = tf.constant(randomness.loop_secret + np.array([[0], [index]], np.uint32))  # Own masks.
    number = tf.convert_to_tensor(randomness.loop_steps.assign_add(1))
    own = Batch(fetch, 0, size, size)
    InPlace(model, optimizer.inner_optimizer).on_replica(
        lambda weights: step.gradient(weights, own, mechanism, secret, number, leads=index == 0)
    )
