"""Refuses, by name, what cannot be trained privately."""

from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from tfaudit.errors import SettingError

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")


def walk(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Every layer at any depth, with its path. Only models list their layers publicly."""
    path += layer.name
    yield path, layer
    for child in layer._flatten_layers(include_self=False, recursive=False):
        yield from walk(child, path + "/")


def validate_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise SettingError(f"Expected a Keras 3 model, not {type(model).__name__}.")
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise SettingError(
                f"{type(model).__name__} defines its own {method}, which private training would "
                "skip. Remove it and use a loss or add_loss, or call tfaudit.private_step in a "
                "loop of your own."
            )
    validate_layers(model)


def validate_layers(model: keras.Layer) -> None:
    for path, layer in walk(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            raise SettingError(
                f"{path} is a trainable BatchNormalization, which mixes examples and stores their "
                "statistics without noise. Use GroupNormalization or LayerNormalization, or "
                "freeze it with layer.trainable = False."
            )
        if getattr(layer, "stateful", False):
            raise SettingError(
                f"{path} is stateful, so it carries one example into the next. Use stateful=False."
            )


def validate_strategy(strategy: tf.distribute.Strategy) -> None:
    """Replicas in other processes would draw their own batches, and too little noise in all."""
    local = tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy
    if (
        not isinstance(strategy, local)
        and type(strategy).__name__ != "_DefaultDistributionStrategy"
    ):
        raise SettingError(
            f"{type(strategy).__name__} is not supported: all replicas must share one "
            "secret and one batch. Use MirroredStrategy on one machine."
        )


def refuse_state_changes(changed: Iterable[str], operations: Iterable[tf.Operation]) -> None:
    """Refuses a forward pass that writes to Keras variables or to plain TensorFlow ones."""
    names = [*changed, *(op.name for op in operations if op.type.startswith(_WRITES))]
    if names:
        raise SettingError(
            f"The model changes {names[0]} while it reads training data, which would store that "
            "data without noise. Freeze the layer, or remove the update."
        )
