"""Steps of a tf.data pipeline that put one record into several, so that it spends more than ε."""

import collections
import hashlib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.data.pipelines import (
    BATCHING,
    MAPPING,
    ONE_FOR_ONE,
    Dataset,
    before,
    inner_operations,
    is_batched,
    kind_of,
    sources,
    stages,
)
from tfaudit.errors import SettingError
from tfaudit.internals import stage_of

_JOINING = ("Concatenate", "DirectedInterleave")
_READERS = ("TFRecord", "TextLine", "CSVD", "FixedLengthRecord", "GeneratorD", "LoadD", "SqlD")
_SELECTING = {"ShardDataset", "SkipDataset", "FilterDataset"}
_REMEDY = (
    "so each would spend more than the reported ε. Use epochs for more steps, class_weight for "
    "rare classes, and layers of the model for augmentation. If no record is used twice, pass "
    "arrays."
)


def refuse_reuse(dataset: tf.data.Dataset) -> None:
    found = list(stages(dataset))
    # One tensor that is zipped to every record, as in timeseries_dataset_from_array, is no record.
    constants = [
        source
        for stage in found
        if kind_of(stage) == "Zip"
        for source in sources(stage)
        if [kind_of(part) for part in stages(source)] == ["Repeat", "Tensor"]
    ]
    endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    for stage in found:
        repeats = (
            kind_of(stage) == "Repeat"
            and int(stage_of(stage).setting) != 1
            and stage not in constants
        )
        if endless or repeats or "RepeatDataset" in inner_operations(stage):
            raise SettingError(f"The tf.data set repeats its records with repeat(), {_REMEDY}")
    for stage in reversed(found):
        if (check := _CHECKS.get(kind_of(stage))) and check(stage):
            raise SettingError(
                f"The tf.data set repeats its records, or mixes them, in its {kind_of(stage)} "
                f"step, {_REMEDY}"
            )


def _branches_overlap(stage: Dataset) -> bool:
    """Branches from one source may share out its records, as the folds of a validation do."""

    def selections(stage: Dataset) -> list[Dataset]:
        stage = before(stage, (*ONE_FOR_ONE, *MAPPING, *BATCHING))
        parts = sources(stage) if kind_of(stage) in _JOINING else []
        return [found for part in parts for found in selections(part)] or [stage]

    for group in _by_origin(selections(stage)):
        shared = (s for s in stages(group[0]) if all(s in stages(other) for other in group))
        common = next(shared, list(stages(group[0]))[-1])
        if sum(map(_contents, group), collections.Counter()) - _contents(common):
            return True
    return False


def _pairs_with_others(stage: Dataset) -> bool:
    """Branches from one source may be zipped while they keep step, as inputs and labels do."""
    for group in _by_origin(sources(stage)):
        for part in (part for branch in group for part in stages(branch)):
            own = not all(part in stages(branch) for branch in group)
            reorders = kind_of(part) == "Shuffle" and (own or stage_of(part).setting)
            if reorders or (own and kind_of(part) == "Skip"):
                return True
    return False


def _multiplies(stage: Dataset) -> bool:
    """flat_map may load the records that a name stands for, but not make several of one."""
    [source], [(given, function)] = sources(stage), stage_of(stage).functions
    operations = inner_operations(stage)
    if not _is_dense(source):  # Windows, which are the records from here on.
        return False
    if _are_names(source) or any(name.startswith(_READERS) for name in operations):
        arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
        whole_set = any(tensor.dtype == tf.variant for tensor in function.captured_inputs)
        same_for_all = not any(argument.consumers() for argument in arguments)
        rereads = same_for_all or (whole_set and not operations & _SELECTING)
        return rereads and len(list(source.take(2))) > 1

    def surplus(*element: Any) -> tf.Tensor:
        made = given(*element).reduce(0, lambda count, _: count + 1)
        return made - (tf.shape(tf.nest.flatten(element)[0])[0] if is_batched(source) else 1)

    return bool(source.map(surplus).reduce(0, tf.maximum) > 0)


def _splits_records(stage: Dataset) -> bool:
    """unbatch after a map that gave each record a new axis."""
    [source] = sources(stage)
    start = before(source, (*ONE_FOR_ONE, *MAPPING))
    if is_batched(source) or _are_names(start) or not (_is_dense(start) and _is_dense(source)):
        return False
    first, last = (tf.nest.flatten(part.element_spec)[0].shape.rank for part in (start, source))
    return (last or 0) > (first or 0)


def _mixes_a_batch(stage: Dataset) -> bool:
    """Changes the last record of a batch, and looks at the others."""
    [source] = sources(stage)
    if not (is_batched(source) and _is_dense(source) and _is_dense(stage)):
        return False

    [(function, _)] = stage_of(stage).functions

    def mapped(batch: Any) -> list[np.ndarray]:
        applied = tf.data.Dataset.from_tensors(batch).map(function)
        return [np.asarray(part) for part in tf.nest.flatten(next(applied.as_numpy_iterator()))]

    def with_last(part: np.ndarray, last: Any) -> np.ndarray:
        return np.concatenate([part[:-1], np.broadcast_to(last, part[:1].shape).astype(part.dtype)])

    batch = next(source.as_numpy_iterator(), None)
    if batch is None or not all(map(np.ndim, tf.nest.flatten(batch))):
        return False
    size, plain = len(tf.nest.flatten(batch)[0]), mapped(batch)
    if any(part.ndim and len(part) > size for part in plain):
        return True
    if _digest(plain) == _digest(mapped(batch)):
        swapped = mapped(tf.nest.map_structure(lambda part: with_last(part, part[0]), batch))
        pairs = [(a, b) for a, b in zip(plain, swapped, strict=True) if a.shape == b.shape]
        return any(_differs_in_several_rows(a, b) for a, b in pairs if a.ndim)
    # Under random augmentation all rows differ, but a NaN still shows where a record went.
    spoiled = mapped(
        tf.nest.map_structure(lambda p: with_last(p, np.nan) if p.dtype.kind == "f" else p, batch)
    )
    pairs = [(a, b) for a, b in zip(plain, spoiled, strict=True) if a.dtype.kind == "f" and a.ndim]
    return any(
        _differs_in_several_rows(np.isnan(a), np.isnan(b)) for a, b in pairs if a.shape == b.shape
    )


def _differs_in_several_rows(a: np.ndarray, b: np.ndarray) -> bool:
    same = np.isclose(a, b, atol=1e-6, equal_nan=True) if a.dtype.kind == "f" else a == b
    return bool(np.sum(~same.reshape(len(a), -1).all(1)) > 1)


_CHECKS = {
    **dict.fromkeys(_JOINING, _branches_overlap),
    **dict.fromkeys(("FlatMap", "Interleave", "ParallelInterleave"), _multiplies),
    **dict.fromkeys(MAPPING, _mixes_a_batch),
    "Zip": _pairs_with_others,
    "Unbatch": _splits_records,
}


def _is_dense(stage: Dataset) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(stage.element_spec))


def _are_names(stage: Dataset) -> bool:
    """Whether each element is just a file's name or number."""
    spec = stage.element_spec
    return isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 and not spec.dtype.is_floating


def _by_origin(branches: list[Dataset]) -> list[list[Dataset]]:
    """The groups of branches that have one source. Equal arrays are one source."""

    def origin(branch: Dataset) -> Hashable:
        root = list(stages(branch))[-1]
        return _digest(stage_of(root).setting) if kind_of(root) == "TensorSlice" else id(root)

    groups = collections.defaultdict(list)
    for branch in branches:
        groups[origin(branch)].append(branch)
    return [group for group in groups.values() if len(group) > 1]


def _contents(stage: Dataset) -> collections.Counter[bytes]:
    elements = stage.as_numpy_iterator()
    return collections.Counter(_digest(tf.nest.flatten(element)) for element in elements)


def _digest(parts: Iterable[Any]) -> bytes:
    arrays = map(np.asarray, parts)
    content = (repr(a.tolist()).encode() if a.dtype == object else a.tobytes() for a in arrays)
    return hashlib.sha256(b"".join(content)).digest()
