"""What a tf.data pipeline does to its records. TensorFlow offers no public view of one."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

BATCHING = ("Batch", "ParallelBatch", "PaddedBatch")
MAPPING = ("Map", "ParallelMap")
ONE_FOR_ONE = ("Prefetch", "Shuffle", "Cache", "Options", "Restructured", "AssertCardinality")


def kind_of(stage: Any) -> str:
    return type(stage).__name__.lstrip("_").removesuffix("Dataset")


def sources(stage: Any) -> list[Any]:
    """The data sets whose records it reads."""
    return list(getattr(stage, "_data_inputs", None) or stage._inputs())


def stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in sources(dataset):
        yield from stages(source)


def before(stage: Any, kinds: tuple[str, ...]) -> Any:
    """What comes before the last steps of these kinds."""
    while kind_of(stage) in kinds:
        [stage] = sources(stage)
    return stage


def is_batched(stage: Any) -> bool:
    kept = (*ONE_FOR_ONE, *MAPPING, "Filter", "Take", "Skip", "Shard")
    stage = before(stage, kept)
    joins = kind_of(stage) in ("Zip", "Concatenate", "DirectedInterleave")
    return all(map(is_batched, sources(stage))) if joins else kind_of(stage) in BATCHING


def inner_operations(stage: Any) -> set[str]:
    """Those in the functions that a stage calls, such as flat_map's."""
    graphs = [wrapped.function.graph.as_graph_def() for wrapped in stage._functions()]
    nested = [node for graph in graphs for f in graph.library.function for node in f.node_def]
    return {node.op for node in (*nested, *(node for graph in graphs for node in graph.node))}


def before_padding(dataset: Any) -> tuple[tf.data.Dataset, int] | None:
    """The records that a last padded_batch pads to their batch's longest, and its batch size."""
    dataset = before(dataset, ONE_FOR_ONE)
    shapes = [spec.shape[1:] for spec in tf.nest.flatten(dataset.element_spec)]
    if kind_of(dataset) != "PaddedBatch" or all(shape.is_fully_defined() for shape in shapes):
        return None
    return sources(dataset)[0], int(dataset._batch_size)
