"""The DP optimizer, and the private step for training loops of your own."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp import noise
from tfaudit.dp.step import Batch, Mechanism, PrivateStep
from tfaudit.dp.validation import validate_strategy
from tfaudit.errors import SettingError, require_count, require_number

_LARGEST_DEFAULT_CHUNK = 320


class _Randomness:
    """Holds what must never be saved. Keras and checkpoints skip plain objects."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self.loop_secret = noise.draw_secret(self.generator(0))
        with tf.init_scope():
            first = tf.VariableAggregation.ONLY_FIRST_REPLICA
            self.loop_steps = tf.Variable(0, dtype=tf.int64, trainable=False, aggregation=first)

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
        require_number("l2_norm_clip", l2_norm_clip)
        if noise_multiplier is not None:
            require_number("noise_multiplier", noise_multiplier, zero=True)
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
        self.inner_optimizer = inner
        self.l2_norm_clip = float(l2_norm_clip)
        self.noise_multiplier = None if noise_multiplier is None else float(noise_multiplier)
        self.randomness = _Randomness(seed)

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


def apply_private_step(
    optimizer: DPOptimizer,
    step: PrivateStep,
    batch: Batch,
    mechanism: Mechanism,
    secret: Any,
    number: Any,
) -> None:
    """One update of the model's variables, from this replica's part of the batch."""
    validate_strategy(tf.distribute.get_strategy())
    variables = step.model.trainable_variables
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    weights = [tf.convert_to_tensor(variable.value) for variable in variables]
    gradients = step.gradient(weights, batch, mechanism, secret, number, replicas)
    optimizer.inner_optimizer.apply(gradients, variables)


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
        return tf.nest.map_structure(
            lambda part: tf.gather(part, positions), padded
        ), positions >= 0

    apply_private_step(
        optimizer,
        PrivateStep(model, lambda examples: loss(*examples), chunk_size, xla=True),
        Batch(fetch, 0, size, size),
        Mechanism(optimizer.l2_norm_clip, optimizer.noise_multiplier, float(batch_size)),
        tf.constant(optimizer.randomness.loop_secret),
        tf.convert_to_tensor(optimizer.randomness.loop_steps.assign_add(1)),
    )
