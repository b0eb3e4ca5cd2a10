"""The layers and variables of a model."""

from collections.abc import Iterable, Iterator

import keras

from tfaudit import internals
from tfaudit.errors import SettingError


def walk(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Every layer at any depth, with its path."""
    path += layer.name
    yield path, layer
    for child in internals.layers_in(layer, recursive=False):
        yield from walk(child, path + "/")


def unique_layers(model: keras.Layer) -> list[keras.Layer]:
    return [model, *internals.layers_in(model)]


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    """The states of the model's random layers."""
    return list(filter(is_seed, model.variables))


def paths_of(model: keras.Layer, wanted: Iterable[keras.Layer | str]) -> frozenset[str]:
    """Where these layers are. Text names one by its name, or by the end of its path."""
    paths = set()
    for one in [wanted] if isinstance(wanted, (str, keras.Layer)) else wanted:
        found = {
            path: layer
            for path, layer in walk(model)
            if layer is one or (isinstance(one, str) and f"/{path}".endswith(f"/{one}"))
        }
        if len(set(map(id, found.values()))) != 1:
            which = f"several layers: {', '.join(found)}" if found else "no layer of the model"
            raise SettingError(f"{getattr(one, 'name', one)!r} names {which}.")
        paths |= set(found)
    return frozenset(paths)
