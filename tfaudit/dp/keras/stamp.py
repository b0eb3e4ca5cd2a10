"""A mark in the last bits of noisily trained weights.

A plain Keras file or an array has no place for a budget. The mark goes wherever the values go, and
shows that they have spent one. It moves a few weights by a rounding error, and depends on no data.
"""

import math

import numpy as np

_SIGNATURE = np.unpackbits(np.frombuffer(b"\x9d\x4e\xb2\x67", np.uint8))
_MOST_BITS_PER_VALUE = 4


def stamped(values: np.ndarray) -> np.ndarray | None:
    """A copy with the mark. None if these values are too few or too coarse to hold it."""
    bits = math.ceil(len(_SIGNATURE) / max(values.size, 1))
    if values.dtype not in (np.float32, np.float64) or bits > _MOST_BITS_PER_VALUE:
        return None
    count = math.ceil(len(_SIGNATURE) / bits)
    pattern = np.resize(_SIGNATURE, (count, bits)) @ 2 ** np.arange(bits)
    copy = np.array(values, order="C")
    words = copy.reshape(-1).view(f"i{values.itemsize}")[:count]
    words[:] = words >> bits << bits | pattern
    return copy


def has_stamp(values: np.ndarray) -> bool:
    first = values.flat[: len(_SIGNATURE)]
    marked = stamped(first)
    return marked is not None and np.array_equal(marked, first)
