"""What probes ask of any framework's adapter. This code also runs in a trainer's environment.

Every probe model is linear in its weights, which start at 0, and its loss is minus the label
times its summed output. So a record's gradient is known and constant, and the final weights are
the sum of all that the trainer did.
"""

from typing import NamedTuple

import numpy as np

from tfaudit.mechanism.config import DPConfig


class ProbeJob(NamedTuple):
    """One training of the probe model of this name. An adapter answers it."""

    model: str
    x: np.ndarray
    y: np.ndarray
    config: DPConfig
    entropy: tuple[int, ...]
    compiled_mean: bool = False


class WeightChanges(NamedTuple):
    """How far each variable moved, flattened; or the traceback with which the trainer refused."""

    trainable: list[np.ndarray]
    non_trainable: list[np.ndarray]
    refusal: str = ""
