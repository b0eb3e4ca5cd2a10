"""A tf.data set as arrays. Poisson sampling needs every record within reach."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfaudit.data import pipelines
from tfaudit.data.oversampling import refuse_reuse
from tfaudit.data.records import MAX_VALUES, require_room
from tfaudit.errors import SettingError

_READ_AT_ONCE = 2**22  # Values.
_KEPT_UNCOUNTED = MAX_VALUES // 10


class Arrays(NamedTuple):
    """All records of a data set, in its structure.

    Attributes:
        batch_size: None if it was not batched.
        lengths: for each array that was padded, by its place, every record's own length.
    """

    parts: Any
    batch_size: int | None
    lengths: dict[str, np.ndarray]


def to_arrays(
    dataset: tf.data.Dataset,
    input_shape: Sequence[int | None] | None = None,
    *,
    any_length: bool = False,
) -> Arrays:
    """`input_shape` is that of a batch of the model's first input, if that is known."""
    refuse_reuse(dataset)
    unpadded = pipelines.before_padding(dataset) if any_length else None
    dataset, batch_size = unpadded or (dataset, None)
    shapes = [spec.shape for spec in _specs(dataset)]
    if not unpadded and _is_batched(shapes, input_shape):
        batches = _read(dataset)
        return Arrays(_joined(batches), len(tf.nest.flatten(batches[0])[0]), {})

    values = sum(math.prod(side or 1 for side in shape or ()) for shape in shapes)
    require_room(max(int(dataset.cardinality()), 0), values)
    size = int(np.clip(_READ_AT_ONCE // max(values, 1), 1, 1024))
    varying = [at for at, shape in enumerate(shapes) if shape.rank and shape[0] is None]
    if not (any_length and varying):
        return Arrays(_joined(_read(dataset.batch(size))), batch_size, {})

    def with_lengths(*parts: Any) -> Any:
        flat = tuple(tf.nest.flatten(parts))
        return flat, {str(at): tf.shape(flat[at])[0] for at in varying}

    flat, lengths = _joined(_read(dataset.map(with_lengths).padded_batch(size)), pad=True)
    lengths = {at: found for at, found in lengths.items() if np.ptp(found)}
    return Arrays(tf.nest.pack_sequence_as(dataset.element_spec, flat), batch_size, lengths)


def _specs(dataset: tf.data.Dataset) -> list[tf.TensorSpec]:
    specs = tf.nest.flatten(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise SettingError("The tf.data set must yield dense tensors, not ragged or sparse ones.")
    return list(specs)


def _read(dataset: tf.data.Dataset) -> list[Any]:
    """All batches. A large set is counted first, so that one past the limit takes no memory."""
    batches, records = [], 0
    for batch, records, values in _counted(dataset):  # noqa: B007
        batches.append(batch)
        if values > _KEPT_UNCOUNTED:
            batches.clear()
    if records and not batches:
        batches = [batch for batch, *_ in _counted(dataset)]
    if not batches:
        raise SettingError("The tf.data set is empty, or can be read only once.")
    return batches


def _counted(dataset: tf.data.Dataset) -> Iterator[tuple[Any, int, int]]:
    """Each batch, with the records and the values up to it."""
    records, batches = 0, int(dataset.cardinality())
    try:
        for batch in dataset.as_numpy_iterator():
            parts = tf.nest.flatten(batch)
            width = sum(part[:1].size for part in parts)
            records += len(parts[0])
            if records == len(parts[0]):  # All but the last are most likely as large as the first.
                require_room(records * (batches - 1), width)
            require_room(records, width)
            yield batch, records, records * width
    except tf.errors.InvalidArgumentError as error:
        raise SettingError(f"The tf.data set cannot be read: {error.message}") from None


def _joined(batches: list[Any], *, pad: bool = False) -> Any:
    def join(*parts: np.ndarray) -> np.ndarray:
        if pad and parts[0].ndim > 1:
            longest = max(part.shape[1] for part in parts)
            require_room(sum(map(len, parts)), longest * math.prod(parts[0].shape[2:]))
            parts = tuple(_padded(part, longest) for part in parts)
        return np.concatenate(parts)

    try:
        return tf.nest.map_structure(join, *batches)
    except SettingError:
        raise
    except ValueError:
        raise SettingError(
            "The batches of the tf.data set differ in shape. Pad all to one length, make "
            "padded_batch the last step, or leave the records unbatched."
        ) from None


def _padded(part: np.ndarray, length: int) -> np.ndarray:
    widths = [(0, 0), (0, length - part.shape[1])] + [(0, 0)] * (part.ndim - 2)
    return np.pad(part, widths, constant_values=b"" if part.dtype == object else 0)


def _is_batched(shapes: list[tf.TensorShape], input_shape: Sequence[int | None] | None) -> bool:
    if any(shape.rank == 0 for shape in shapes):
        return False
    if input_shape and shapes[0].rank == len(input_shape) - 1:
        # Keras adds a last axis of 1 by itself, so this may be a batch that lacks it.
        return not shapes[0].is_compatible_with(input_shape[1:]) or (
            input_shape[-1] == 1 and shapes[0][0] is None and input_shape[1] is not None
        )
    if input_shape and shapes[0].rank == len(input_shape):
        return shapes[0][1:].is_compatible_with(input_shape[1:]) or shapes[0][0] is None
    return len({shape[0] for shape in shapes if shape.rank}) <= 1
