"""What a model's weights have spent of the privacy budget."""

import secrets
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.bounds.upper import Spend
from tfaudit.dp.validation import walk
from tfaudit.errors import SettingError

FORMAT_VERSION = 1

_spent_by_layer: weakref.WeakKeyDictionary[Any, dict[int, Spend]] = weakref.WeakKeyDictionary()


class Ledger:
    """One row for each call of `fit`: format, tag, rate, noise multiplier, repeats.

    What is spent stays with the layers that were trained, in whatever model they are put next.
    The rows are also in `variable`, so that a tf.train.Checkpoint carries them. Tags let rows
    from any source merge: loading an older checkpoint refunds nothing, and charges nothing twice.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        with tf.init_scope():
            self.variable = tf.Variable(np.zeros((0, 5)), shape=(None, 5), trainable=False)

    def new_tag(self) -> int:
        return secrets.randbits(50)  # Exact in a float64, and unrelated to any seed.

    def charge(self, tag: int, spend: Spend) -> None:
        """Sets what one call of `fit` has spent so far."""
        self.merge(np.array([[FORMAT_VERSION, tag, *spend]], float))

    def merge(self, rows: np.ndarray) -> None:
        layers = [layer for _, layer in walk(self._model)]
        found = [item for layer in layers for item in _spent_by_layer.get(layer, {}).items()]
        for version, tag, rate, noise, repeats in [*self.variable.numpy().tolist(), *rows.tolist()]:
            if version > FORMAT_VERSION:
                raise SettingError("This model was saved by a newer tfaudit. Upgrade to load it.")
            found.append((int(tag), Spend(rate, noise, int(repeats))))
        entries = dict(sorted(found, key=lambda item: (item[0], item[1].repeats)))
        for layer in layers:
            if layer.trainable_weights:
                _spent_by_layer[layer] = entries
        table = [[FORMAT_VERSION, tag, *spend] for tag, spend in entries.items()]
        self.variable.assign(np.reshape(np.array(table, float), (-1, 5)))

    def rows(self) -> np.ndarray:
        self.merge(np.zeros((0, 5)))
        return self.variable.numpy()

    def spends(self) -> list[Spend]:
        return [Spend(rate, noise, int(count)) for _, _, rate, noise, count in self.rows().tolist()]
