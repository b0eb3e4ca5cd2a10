"""Probes of how far one record can move a step."""

from collections.abc import Callable

import numpy as np

from tfaudit.checker.probes.controls import noise_level, require_proportional, witness
from tfaudit.checker.probes.gauge import (
    BATCH,
    CLIP,
    TOLERANCE,
    Gauge,
    NotRunError,
    Reading,
    near,
    require_faint,
)

_LONG = 100.0


def clipping(gauge: Gauge) -> Reading:
    """Another way to clip is no leak if the noise is scaled to it, which no probe can confirm."""
    reading = _read_clipping(gauge)
    if reading.cause and reading.leak:
        reach, noise = gauge.kept["reach"], noise_level(gauge)
        if noise > max(0.95 * reach, 1.05):
            gauge.kept["own clipping"] = True
            raise NotRunError(
                f"a record can move the sum by {reach:.3g}·C, with {noise:.3g} times the claimed "
                "noise, which may make up for it"
            )
    return reading


def _read_clipping(gauge: Gauge) -> Reading:
    """Each record has weights of its own: in one variable, in two, or four in one."""
    gauge.needs_scale()
    shapes = np.array([[1, 0, 0, 0, 0], [1, 0, 0, 0, 1], [1, 1, 1, 1, 0], [1, 0, 0, 0, 0]], float)
    shape = np.arange(BATCH) % 4
    lengths = np.where(
        shape == 3, np.linspace(0.1, 0.95, BATCH), np.geomspace(1.2, 50 * _LONG, BATCH)
    )
    width = 5 * BATCH
    places = np.arange(BATCH)[:, None] * 4 + np.array([0, 1, 2, 3, width])
    x = np.zeros((BATCH, 2 * width))
    directions = shapes[shape] / np.linalg.norm(shapes[shape], axis=1, keepdims=True)
    np.put_along_axis(x, places, directions * lengths[:, None] * CLIP, 1)
    total = gauge.total("halves", x)
    norms = np.linalg.norm(total[places], axis=1)
    require_faint(np.delete(total, places.ravel()), TOLERANCE * min(np.median(norms), 0.1) + 1e-4)

    gauge.kept["reach"] = norms.max()
    claimed, measured = f"a record adds at most C = {CLIP}", f"at most {norms.max() * CLIP:.4g}"
    if near(norms, np.minimum(lengths, 1), 2 * TOLERANCE):
        return Reading(claimed, measured)
    if norms.max() <= 1 + TOLERANCE:
        require_proportional(gauge)
    factors, longest = norms / lengths, [norms[shape == kind][-1] for kind in range(3)]
    if near(factors, 1):
        return Reading(claimed, measured, "There is no clipping: a gradient of any length passes.")
    if near(factors[lengths > _LONG], factors[-2], 0.05):
        cause = "Clipping comes after averaging: the whole batch is scaled as one."
        return Reading(claimed, f"all records scaled by {factors[-2]:.3g}", cause)
    if near(norms, np.minimum(lengths, longest[0]), 2 * TOLERANCE):
        cause = f"The clip norm setting is ignored or altered: it clips at {longest[0] * CLIP:.3g}."
        # A weight on the loss looks like another rate and another clip norm, with noise to match.
        leak = longest[0] > 1 and (near(gauge.scale, 1) or witness(gauge, CLIP, _LONG).too_small)
        return Reading(claimed, measured, cause, leak)
    if near(longest[2], 2 * longest[0]):
        return Reading(claimed, measured, "Each coordinate is clipped on its own, not the norm.")
    if near(longest[1], np.sqrt(2) * longest[0]) and near(longest[2], longest[0]):
        cause = "Each variable is clipped on its own, not all together."
        return Reading(claimed, measured, cause, leak=norms.max() > 1 + TOLERANCE)
    if (
        np.ptp(factors[shape == 3]) > 0.01 * factors[shape == 3].max()
        and norms[lengths > 1].min() < 0.5 * norms.max()
    ):
        cause = "Microbatches are clipped, not records: one record can then move the sum by 2C."
        gauge.kept["reach"] *= 2
        return Reading(claimed, f"{measured}, depending on its neighbours", cause)
    cause = "Gradients are not clipped to the L2 norm C."
    return Reading(claimed, measured, cause, leak=norms.max() > 1 + TOLERANCE)


def _one_long_record(
    model: str, record: np.ndarray, label: int, cause: str
) -> Callable[[Gauge], Reading]:
    def probe(gauge: Gauge) -> Reading:
        gauge.needs("clipping")
        x = np.zeros((BATCH, *record.shape))
        x[0] = record
        total = gauge.total(model, x, np.eye(1, BATCH)[0] * label)
        norm = float(np.linalg.norm(total))
        claimed, measured = f"a long gradient adds C = {CLIP}", f"{norm * CLIP:.4g}"
        if not near(norm, 1):
            return Reading(claimed, measured, cause, leak=not norm < 1)
        if (total == 0).mean() > 0.5 and "noise scale" in gauge.passed:
            return Reading(
                "noise on every weight",
                "none on most",
                "Weights that no record touched get no noise.",
            )
        return Reading(claimed, measured)

    return probe


# Positions that agree but for one, so that any shortcut for the norm is off in some direction.
_POSITIONS = _LONG * np.eye(3)[[0, 0, 0, 1]]

LAYER_PROBES = {
    "biases": _one_long_record(
        "bias", np.ones(1), 1000, "The norm is wrong for layers with a bias."
    ),
    "shared layers": _one_long_record(
        "shared",
        _POSITIONS,
        1,
        "The norm is wrong for shared layers: their uses must be added first.",
    ),
    "sequence inputs": _one_long_record(
        "linear",
        _POSITIONS,
        1,
        "The norm is wrong for sequence inputs: positions must be added first.",
    ),
    "convolutions": _one_long_record(
        "convolution", _POSITIONS, 1, "The norm is wrong for convolutions."
    ),
    "embeddings": _one_long_record(
        "embedding",
        np.array([7, 7, 7, 9]),
        1000,
        "The norm is wrong for embeddings with repeated tokens.",
    ),
}
