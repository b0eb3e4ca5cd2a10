"""Probes of the norm in layers for which trainers take shortcuts. One record has a gradient."""

import numpy as np

from tfaudit.checker.probes import noise
from tfaudit.checker.probes.base import BATCH, CLIP, Checker, ProbeFunction, Reading, near

# Positions that agree but for one, so that any shortcut for the norm is off in some direction.
_POSITIONS = 100 * np.eye(3)[[0, 0, 0, 1]]


def _probe(model: str, record: np.ndarray, label: int, layers: str) -> ProbeFunction:
    def read(checker: Checker) -> Reading:
        x = np.zeros((BATCH, *record.shape))
        x[0] = record
        total = checker.total(model, x, np.eye(1, BATCH)[0] * label)
        norm = float(np.linalg.norm(total))
        claimed, measured = f"a long gradient adds C = {CLIP}", f"{norm * CLIP:.4g}"
        if not near(norm, 1):
            return Reading(claimed, measured, f"The norm is wrong for {layers}.", leak=not norm < 1)
        if (total == 0).mean() > 0.5 and noise.scale in checker.passed:
            cause = "Weights that no record touched get no noise."
            return Reading("noise on every weight", "none on most", cause)
        return Reading(claimed, measured)

    return read


biases = _probe("bias", np.ones(1), 1000, "layers with a bias")
shared = _probe("shared", _POSITIONS, 1, "shared layers: their uses must be added first")
sequences = _probe("linear", _POSITIONS, 1, "sequence inputs: positions must be added first")
convolutions = _probe("convolution", _POSITIONS, 1, "convolutions")
embeddings = _probe("embedding", np.array([7, 7, 7, 9]), 1000, "embeddings with repeated tokens")
