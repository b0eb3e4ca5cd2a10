"""The directions in which the data varies least."""

import numpy as np
from scipy import linalg

from tfaudit.errors import SettingError

MAX_SVD_SIDE = 12_000
_BLOCK_ROWS = 2048


def quiet_directions(matrix: np.ndarray, count: int) -> np.ndarray:
    """The right singular vectors of the `count` smallest singular values, as rows.

    The SVD is taken through the Gram matrix of the shorter side, in float64: no copy of the
    data, and no singular vectors that would be thrown away.
    """
    records, features = matrix.shape
    wide = features - records >= count
    if (records if wide else features) > MAX_SVD_SIDE:
        raise SettingError(
            f"The SVD of {records:,} × {features:,} is past the limit: records or features must "
            f"be at most {MAX_SVD_SIDE:,}. Audit fewer records."
        )
    gram = _gram(matrix.T if wide else matrix)
    # Constant columns leave many directions at zero, among which rounding would choose. A fixed
    # ramp far below any real variance chooses instead, the same on every machine.
    gram[np.diag_indices_from(gram)] += (np.trace(gram) or 1) * np.linspace(1e-13, 1e-12, len(gram))
    if wide:  # Some directions are orthogonal to every record: project random ones there.
        vectors = np.random.default_rng(0).normal(size=(features, count))
        blocks = [slice(at, at + _BLOCK_ROWS) for at in range(0, features, _BLOCK_ROWS)]
        factor = linalg.cho_factor(gram, overwrite_a=True)
        mix = linalg.cho_solve(factor, sum(matrix[:, block] @ vectors[block] for block in blocks))
        vectors -= np.concatenate([matrix[:, block].T @ mix for block in blocks])
        vectors = np.linalg.qr(vectors)[0].T
    else:
        vectors = linalg.eigh(gram, subset_by_index=(0, count - 1), overwrite_a=True)[1].T
    peaks = np.take_along_axis(vectors, np.abs(vectors).argmax(1)[:, None], 1)
    return (vectors * np.sign(peaks)).astype(np.float32)


def _gram(matrix: np.ndarray) -> np.ndarray:
    gram = np.zeros((matrix.shape[1],) * 2)
    for at in range(0, len(matrix), _BLOCK_ROWS):
        block = matrix[at : at + _BLOCK_ROWS].astype(float)
        gram += block.T @ block
    return gram
