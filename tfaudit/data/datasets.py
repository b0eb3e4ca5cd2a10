"""A tf.data set as arrays. Poisson sampling needs every record within reach."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.data.records import require_room
from tfaudit.errors import SettingError


def to_arrays(dataset: tf.data.Dataset, input_rank: int | None = None) -> tuple[Any, int | None]:
    """All records, in the data set's structure, and its batch size if it was batched.

    `input_rank` is the rank of a batch of the model's first input, if that is known.
    """
    if _repeats(dataset) or dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise SettingError(
            "The tf.data set repeats its records, so each would spend more than the reported ε. "
            "Remove repeat(), and use epochs."
        )
    batched = _is_batched(
        [spec.shape for spec in tf.nest.flatten(dataset.element_spec)], input_rank
    )
    batches, values = [], 0
    for batch in (dataset if batched else dataset.batch(1024)).as_numpy_iterator():
        batches.append(batch)
        parts = tf.nest.flatten(batch)
        values += len(parts[0])
        require_room(values, sum(part[:1].size for part in parts))
    if not batches:
        raise SettingError("The tf.data set is empty.")
    try:
        arrays = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
    except ValueError:
        raise SettingError(
            "The batches of the tf.data set differ in shape: pad to one length."
        ) from None
    return arrays, len(tf.nest.flatten(batches[0])[0]) if batched else None


def _repeats(dataset: Any) -> bool:
    # tf.data offers no public view of a pipeline.
    repeated = type(dataset).__name__.endswith("RepeatDataset") and int(dataset._count) != 1
    return repeated or any(map(_repeats, dataset._inputs()))


def _is_batched(shapes: list[tf.TensorShape], input_rank: int | None) -> bool:
    if any(shape.rank == 0 for shape in shapes):
        return False
    if input_rank and shapes[0].rank in (input_rank, input_rank - 1):
        return shapes[0].rank == input_rank
    return len({shape[0] for shape in shapes}) == 1
