"""What a tf.data pipeline does to its records. TensorFlow offers no public view of one."""

import collections
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfaudit.errors import SettingError

_COPYING = {"Tile", "Pack", "ConcatV2", "BroadcastTo", "GatherV2"}
_ONE_FOR_ONE = ("Prefetch", "Shuffle", "Cache", "Options")


def _kind(stage: Any) -> str:
    return type(stage).__name__.lstrip("_").removesuffix("Dataset")


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _stages(source)


def _inner_operations(stage: Any) -> set[str]:
    """Those in the functions that a stage calls, such as flat_map's."""
    graphs = [wrapped.function.graph.as_graph_def() for wrapped in stage._functions()]
    nested = [node for graph in graphs for f in graph.library.function for node in f.node_def]
    return {node.op for node in (*nested, *(node for graph in graphs for node in graph.node))}


def refuse_reuse(dataset: tf.data.Dataset) -> None:
    """A record that comes twice in an epoch would spend more than the reported ε."""
    stages = list(_stages(dataset))
    # One tensor that is zipped to every record, as in timeseries_dataset_from_array, is no record.
    constants = [
        source
        for stage in stages
        if _kind(stage) == "Zip"
        for source in stage._inputs()
        if [_kind(part) for part in _stages(source)] == ["Repeat", "Tensor"]
    ]
    endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    for stage in stages:
        repeats = _kind(stage) == "Repeat" and int(stage._count) != 1 and stage not in constants
        if endless or repeats or "RepeatDataset" in _inner_operations(stage):
            raise SettingError(
                "The tf.data set repeats its records, so each would spend more than the reported "
                "ε. Remove repeat(): use epochs for more steps, and class_weight for rare classes."
            )
    for stage in filter(_may_copy, stages):
        if _has_copies(stage):
            raise SettingError(
                f"The tf.data set repeats its records in its {_kind(stage)} step, so each would "
                "spend more than the reported ε. Use class_weight to balance classes. If the equal "
                "records are different people's, pass them as arrays."
            )


def _may_copy(stage: Any) -> bool:
    """Whether it reads one source twice, or turns one record into several."""
    if _kind(stage) in ("Concatenate", "DirectedInterleave"):
        roots = [part for part in _stages(stage) if not part._inputs()]
        return max(collections.Counter(map(id, roots)).values()) > 1
    if _kind(stage) == "Unbatch":
        return any(_inner_operations(part) & _COPYING for part in _stages(stage))
    inner = _inner_operations(stage)
    from_memory = bool(inner & {"TensorSliceDataset", "TensorDataset"})
    return _kind(stage).endswith(("FlatMap", "Interleave")) and from_memory and not _counts(stage)


def _counts(stage: Any) -> bool:
    """from_generator is a flat_map over one dummy element."""
    return any(_kind(part) == "Tensor" for part in _stages(stage))


def _has_copies(stage: Any) -> bool:
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(stage.element_spec)):
        return False
    seen = set()
    for count, element in enumerate(stage.as_numpy_iterator(), 1):
        parts = (np.asarray(part) for part in tf.nest.flatten(element))
        content = [repr(p.tolist()).encode() if p.dtype == object else p.tobytes() for p in parts]
        seen.add(hashlib.sha256(b"".join(content)).digest())
        if len(seen) < count:
            return True
    return False


def before_padding(dataset: Any) -> tuple[tf.data.Dataset, int] | None:
    """The records that a last padded_batch pads to their batch's longest, and its batch size."""
    while _kind(dataset) in _ONE_FOR_ONE:
        [dataset] = dataset._inputs()
    shapes = [spec.shape[1:] for spec in tf.nest.flatten(dataset.element_spec)]
    if _kind(dataset) != "PaddedBatch" or all(shape.is_fully_defined() for shape in shapes):
        return None
    return dataset._inputs()[0], int(dataset._batch_size)
