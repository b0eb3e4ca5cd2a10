"""What an audit needs to know of a model's purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf


class Task(Protocol):
    """A loss to train on, a readout for attacks, and a measure of how useful the model is.

    It knows nothing of absent records: those are masked where the loss is used.
    """

    def loss(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """One value for each example."""

    def readout(self, outputs: tf.Tensor) -> tf.Tensor:
        """A Keras model's outputs as an attack reads them: a row for each example."""

    def read_predictions(self, outputs: np.ndarray, count: int) -> np.ndarray:
        """The same for what a trainer's predict function returned for this many inputs."""

    def utility(self, readout: np.ndarray, labels: np.ndarray) -> float:
        """Higher is better."""
