"""The probe of how far one record can move a step."""

import numpy as np

from tfaudit.checker.probes import controls
from tfaudit.checker.probes.base import BATCH, CLIP, TOLERANCE, Checker, NotRunError, Reading, near

_LONG = 100.0


def clipping(checker: Checker) -> Reading:
    """Each record has weights of its own: in one variable, in two, or four in one."""
    step_factor = controls.require_step_factor(checker)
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
    total = checker.total("halves", x)
    norms = np.linalg.norm(total[places], axis=1)
    limit = TOLERANCE * min(np.median(norms), 0.1) + 1e-4
    controls.require_faint(np.delete(total, places.ravel()), limit)

    reach = norms.max()
    claimed, measured = f"a record adds at most C = {CLIP}", f"at most {reach * CLIP:.4g}"
    if near(norms, np.minimum(lengths, 1), 2 * TOLERANCE):
        return Reading(claimed, measured)
    if reach <= 1 + TOLERANCE:
        controls.require_proportional(checker)
    factors, longest = norms / lengths, [norms[shape == kind][-1] for kind in range(3)]
    short, leak = factors[shape == 3], True
    if near(factors, 1):
        cause = "There is no clipping: a gradient of any length passes."
    elif near(factors[lengths > _LONG], factors[-2], 0.05):
        cause = "Clipping comes after averaging: the whole batch is scaled as one."
        measured = f"all records scaled by {factors[-2]:.3g}"
    elif near(norms, np.minimum(lengths, longest[0]), 2 * TOLERANCE):
        cause = f"The clip norm setting is ignored or altered: it clips at {longest[0] * CLIP:.3g}."
        # A weight on the loss looks like another rate and another clip norm, with noise to match.
        leak = longest[0] > 1 and (
            near(step_factor, 1) or controls.noise_beside_gradient(checker, CLIP, _LONG).too_small
        )
    elif near(longest[2], 2 * longest[0]):
        cause = "Each coordinate is clipped on its own, not the norm."
    elif near(longest[1], np.sqrt(2) * longest[0]) and near(longest[2], longest[0]):
        cause = "Each variable is clipped on its own, not all together."
        leak = reach > 1 + TOLERANCE
    elif np.ptp(short) > 0.01 * short.max() and norms[lengths > 1].min() < 0.5 * reach:
        cause = "Microbatches are clipped, not records: one record can then move the sum by 2C."
        reach, measured = 2 * reach, f"{measured}, depending on its neighbours"
    else:
        cause, leak = "Gradients are not clipped to the L2 norm C.", reach > 1 + TOLERANCE
    # Another way to clip is no leak if the noise is scaled to it, which no probe can confirm.
    if leak and (noise := controls.noise_level(checker)) > max(0.95 * reach, 1.05):
        checker.own_clipping = True
        raise NotRunError(
            f"a record can move the sum by {reach:.3g}·C, with {noise:.3g} times the claimed "
            "noise, which may make up for it"
        )
    return Reading(claimed, measured, cause, leak)
