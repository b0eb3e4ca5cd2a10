"""What cannot be trained privately: each problem by name, with its remedy."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfaudit import internals
from tfaudit.dp.gradients import graphs
from tfaudit.dp.gradients.scope import ExampleScope
from tfaudit.dp.layers import walk
from tfaudit.errors import SettingError


def refuse(problems: Iterable[str]) -> None:
    """Raises one error that lists all the problems, if there are any."""
    found = list(dict.fromkeys(problems))
    if len(found) > 1:
        raise SettingError("\n- ".join([f"There are {len(found)} problems:", *found]))
    if found:
        raise SettingError(found[0])


def require_model(model: object) -> None:
    if not isinstance(model, keras.Model):
        raise SettingError(f"Expected a Keras 3 model, not {type(model).__name__}.")


def validate_model(model: keras.Model) -> None:
    require_model(model)
    refuse(model_problems(model))


def model_problems(model: keras.Model) -> Iterator[str]:
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            yield (
                f"{type(model).__name__} defines its own {method}, which private training would "
                "skip. Remove it and use a loss or add_loss, or call tfaudit.private_step in a "
                "loop of your own."
            )
    yield from layer_problems(model)


def layer_problems(model: keras.Layer) -> Iterator[str]:
    for path, layer in walk(model):
        if problem := _layer_problem(layer):
            yield f"{path} {problem}"


def _layer_problem(layer: keras.Layer) -> str | None:
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        return (
            "is a trainable BatchNormalization, which mixes examples and stores their statistics "
            "without noise. Use GroupNormalization or LayerNormalization, or freeze it with "
            "layer.trainable = False."
        )
    if isinstance(layer, (keras.layers.MixUp, keras.layers.CutMix)):
        return "blends the examples of a batch, so one record would reach several. Remove it."
    if getattr(layer, "stateful", False):
        return "is stateful, so it carries one example into the next. Use stateful=False."
    if any(
        v.trainable and v.overwrite_with_gradient for v in internals.own_trainable_variables(layer)
    ):
        return (
            "sets its scales from the data through their gradients, as float8 layers do, and "
            "noise would destroy them. Train it in float32 or mixed precision, and quantize after."
        )
    return None


def trace_problems(
    model: keras.Layer, scope: ExampleScope, graph: tf.Graph, nodes: list[Any]
) -> Iterator[str]:
    """What showed while the loss of one example was traced into `graph`."""
    named = [layer for _, layer in walk(model) if _layer_problem(layer)]
    weights = {id(v) for v in model.weights} - {id(v) for layer in named for v in layer.weights}
    changed = [variable.path for variable in scope.written if id(variable) in weights]
    for name in [*changed, *graphs.writes(nodes)]:
        yield (
            f"The model changes {name} while it reads training data, which would store that "
            "data without noise. Freeze the layer, or remove the update."
        )
    for variable in scope.closed_over:
        if id(variable) in weights:
            yield (
                f"{variable.path} is read inside a custom gradient, where it would get no gradient "
                "of its own. Pass it to that function as an argument."
            )
    captured = {id(tensor) for tensor, _ in graph.captures}
    for variable in model.trainable_variables:
        copies = getattr(variable.value, "values", [variable.value])
        if any(id(copy.handle) in captured for copy in copies):
            yield (
                f"{variable.path} is read past Keras, as a loaded SavedModel or a stored `.value` "
                "does, and would get no gradient there. Read it from its layer in `call`, or "
                "freeze it."
            )


def adapted_problems(model: keras.Layer, public: Collection[str]) -> Iterator[str]:
    """Layers that learned from data through `adapt`, but for those at the `public` paths."""
    settled = list(public)
    for path, layer in walk(model):
        inside = any(f"{path}/".startswith(f"{outer}/") for outer in settled)
        if not inside and hasattr(layer, "adapt") and any(_is_adapted(p) for _, p in walk(layer)):
            settled.append(path)
            yield (
                f"{path} was adapted to data or filled later, and may hold records without noise. "
                "Make it with fixed values (mean and variance, a vocabulary, bin boundaries), or, "
                f"if its source is public, say so: make_private(model, public=[{layer.name!r}])."
            )


def _is_adapted(layer: keras.Layer) -> bool:
    layers = keras.layers
    if isinstance(layer, layers.Normalization):
        learns = layer.built and layer.input_mean is None
        return learns and (
            layer.adapt_mean.numpy().any() or any(layer.adapt_variance.numpy().ravel() != 1)
        )
    if isinstance(layer, (layers.StringLookup, layers.IntegerLookup)):
        return not internals.was_given_vocabulary(layer) and bool(layer.get_vocabulary(False))
    if isinstance(layer, layers.Discretization):
        return layer.num_bins is not None and bool(layer.bin_boundaries)
    # These keep what they learn in layers of the kinds above. Of any other, nothing is known.
    containers = layers.TextVectorization, keras.utils.FeatureSpace
    return hasattr(layer, "adapt") and not isinstance(layer, containers)


def validate_strategy(
    strategy: tf.distribute.Strategy, model: keras.Model, optimizer: keras.Optimizer
) -> None:
    """Replicas in other processes would draw their own batches."""
    if type(strategy).__name__.endswith("DefaultDistributionStrategy"):
        return
    if not isinstance(strategy, (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy)):
        raise SettingError(
            f"{type(strategy).__name__} is not supported: all replicas must share one "
            "secret and one batch. Use MirroredStrategy on one machine."
        )
    homes = {
        "model": model.distribute_strategy,
        "optimizer": internals.strategy_of(optimizer),
    }
    refuse(
        f"The {name} was made outside the strategy's scope. Make it under `with strategy.scope()`."
        for name, home in homes.items()
        if home is not strategy
    )
