"""Gives each run of a user's trainer its own randomness. The bound needs trials independent."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfaudit import internals
from tfaudit.errors import TrainerError
from tfaudit.mechanism.config import DPConfig

_NO_TENSORFLOW_SEED = 87654321  # What get_seed gives while no global seed is set.
_OWN_CODE = ("keras", "tensorflow", "tfaudit")


class Seeder:
    """Finds the generators that live beside the trainer. They are copied into every worker, and
    left alone the copies would give several trials the same noise."""

    def __init__(self) -> None:
        gc.unfreeze()  # A Ray worker outlives an audit, and frozen objects are not listed.
        objects = gc.get_objects()

        def instances(*kinds: type) -> list[Any]:
            return [item for item in objects if issubclass(type(item), kinds)]

        self._generators = instances(np.random.BitGenerator, random.Random)
        self._generators += instances(np.random.SeedSequence, np.random.RandomState)
        self._graphs = []
        if tf := sys.modules.get("tensorflow"):
            self._generators += instances(tf.random.Generator)
            for function in instances(type(tf.function(len))):
                if str(function.python_function.__module__).split(".")[0] not in _OWN_CODE:
                    self._graphs.append(function)
        if kind := getattr(
            getattr(sys.modules.get("keras"), "random", None), "SeedGenerator", None
        ):
            self._generators += instances(kind)
        gc.freeze()  # So that collecting after each trial skips the imported libraries.

    @contextlib.contextmanager
    def fresh(self, config: DPConfig, rng: np.random.Generator) -> Iterator[DPConfig]:
        """Enter it after building the model, which may have set seeds of its own."""
        seed, base = int(rng.integers(2**31)), int(rng.integers(2**62))
        for offset, generator in enumerate(self._generators, 1):
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(base + offset).state
            elif isinstance(generator, np.random.SeedSequence):  # Generators spawn from theirs.
                np.random.SeedSequence.__init__(generator, base + offset)
            elif isinstance(generator, np.random.RandomState):  # It keeps a normal in reserve.
                generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
            elif isinstance(generator, random.Random):
                generator.seed(base + offset)
            elif hasattr(generator, "reset_from_seed"):
                generator.reset_from_seed(base + offset)
            else:
                reseed_layers([generator.state], np.random.default_rng(base + offset))
        tf = sys.modules.get("tensorflow")
        # Only if something has set a seed, since setting one drops all compiled kernels.
        if tf and tf.compat.v1.get_seed(1)[0] != _NO_TENSORFLOW_SEED:
            tf.keras.utils.set_random_seed(seed)
            # A seed would be baked into any graph that the trainer keeps, and replay its noise.
            tf.random.set_seed(None)
        random.seed(base)
        np.random.seed(rng.integers(2**32, size=4))  # noqa: NPY002
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(base)
        yield dataclasses.replace(config, seed=seed)
        self._refuse_baked_seeds()

    def _refuse_baked_seeds(self) -> None:
        """The replay would look like a leak, though a single run of the trainer has none."""
        for function in self._graphs:
            if not function.experimental_get_tracing_count():
                continue
            seeded = (g for g in internals.traced_graphs(function) if g.seed is not None)
            nodes = (node for graph in seeded for node in internals.nodes_of(graph))
            if any("seed2" in node.attr and node.attr["seed"].i for node in nodes):
                raise TrainerError(
                    f"The trainer sets TensorFlow's global seed, and draws random numbers in the "
                    f"tf.function {function.python_function.__name__}, which outlives a run. Every "
                    "later run would get the same numbers. Do not set that seed."
                )


def reseed_layers(variables: list[Any], rng: np.random.Generator) -> None:
    for variable in variables:
        if variable.name == "seed_generator_state":
            variable.assign(rng.integers(2**31, size=2).astype(variable.dtype))
