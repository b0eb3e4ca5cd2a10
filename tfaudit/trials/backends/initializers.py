"""Finds the initializer of each weight, so that a start can be drawn again. Keras 2 and 3."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfaudit import internals


@contextlib.contextmanager
def on_new_variable(listener: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Calls `listener(variable, initializer, shape)` before Keras 3 allocates a variable.

    A variable forgets its initializer, and only some layers keep theirs.
    """
    import keras

    kind = getattr(keras, "Variable", None)
    if kind is None:
        yield
        return
    create = kind.__init__

    def announce(self: Any, initializer: Any, shape: Any = None, *args: Any, **kw: Any) -> None:
        listener(self, initializer, shape)
        create(self, initializer, shape, *args, **kw)

    with internals.replaced(kind, "__init__", announce):
        yield


class Initializers(NamedTuple):
    """How a model's trainable weights begin.

    Attributes:
        random: places among the trainable variables, with the initializers that take a seed.
        unknown: the names of weights that may be random, but cannot be drawn from a seed.
    """

    random: list[tuple[int, Any]]
    unknown: list[str]


def find_initializers(
    model: Any, seen: list[tuple[Any, Any]], other_build: list[np.ndarray]
) -> Initializers:
    """`seen` pairs variables with what they were made from. `other_build` holds the trainable
    weights of another call of the same builder."""
    import keras

    places = {id(variable): at for at, variable in enumerate(model.trainable_variables)}
    found: dict[int, Any] = {}
    # Layers that were built before the builder ran are known by their attributes alone.
    for variable, initializer in [*_named_initializers(model), *seen]:
        if id(variable) in places:
            named = isinstance(initializer, str)
            found.setdefault(
                places[id(variable)], keras.initializers.get(initializer) if named else initializer
            )
    random = {at: initializer for at, initializer in found.items() if _takes_seed(initializer)}

    def is_fixed(place: int, variable: Any) -> bool:
        values, source = variable.numpy(), found.get(place)
        by_keras = callable(source) and str(source.__module__).startswith("keras.")
        patterned = by_keras or len(np.unique(values)) <= 2  # As a bias of ones and zeros is.
        return patterned and np.array_equal(values, other_build[place])

    unknown = [
        getattr(variable, "path", variable.name)
        for place, variable in enumerate(model.trainable_variables)
        if place not in random and not is_fixed(place, variable)
    ]
    return Initializers(list(random.items()), unknown)


def draw(initializer: Any, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    config = {**initializer.get_config(), "seed": int(rng.integers(1, 2**31 - 1))}
    return np.asarray(type(initializer).from_config(config)(shape))


def _takes_seed(initializer: Any) -> bool:
    try:
        return hasattr(initializer, "seed") and "seed" in initializer.get_config()
    except (AttributeError, NotImplementedError):
        return False


def _named_initializers(model: Any) -> Iterator[tuple[Any, Any]]:
    """Variables and their initializers, paired by Keras's naming: kernel_initializer."""
    for layer in (model, *internals.layers_in(model)):
        for attribute, initializer in vars(layer).items():
            if attribute.endswith("_initializer") and callable(initializer):
                name = attribute.removesuffix("_initializer")
                for candidate in (name, f"{name}_kernel", name.replace("depthwise", "kernel")):
                    if getattr(layer, candidate, None) is not None:
                        yield getattr(layer, candidate), initializer
                        break
