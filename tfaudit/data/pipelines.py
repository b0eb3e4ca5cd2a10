"""What a tf.data pipeline does to its records."""

from collections.abc import Iterator
from typing import TypeAlias

import tensorflow as tf

from tfaudit.internals import nodes_of, stage_of

Dataset: TypeAlias = tf.data.Dataset
BATCHING = ("Batch", "ParallelBatch", "PaddedBatch")
MAPPING = ("Map", "ParallelMap")
ONE_FOR_ONE = ("Prefetch", "Shuffle", "Cache", "Options", "Restructured", "AssertCardinality")


def kind_of(stage: Dataset) -> str:
    return stage_of(stage).kind


def sources(stage: Dataset) -> list[Dataset]:
    return stage_of(stage).sources


def stages(dataset: Dataset) -> Iterator[Dataset]:
    yield dataset
    for source in sources(dataset):
        yield from stages(source)


def before(stage: Dataset, kinds: tuple[str, ...]) -> Dataset:
    """What comes before the last steps of these kinds."""
    while kind_of(stage) in kinds:
        [stage] = sources(stage)
    return stage


def is_batched(stage: Dataset) -> bool:
    kept = (*ONE_FOR_ONE, *MAPPING, "Filter", "Take", "Skip", "Shard")
    stage = before(stage, kept)
    joins = kind_of(stage) in ("Zip", "Concatenate", "DirectedInterleave")
    return all(map(is_batched, sources(stage))) if joins else kind_of(stage) in BATCHING


def inner_operations(stage: Dataset) -> set[str]:
    """Those in the functions that a stage calls, such as flat_map's."""
    return {node.op for _, traced in stage_of(stage).functions for node in nodes_of(traced.graph)}


def before_padding(dataset: Dataset) -> tuple[tf.data.Dataset, int] | None:
    """The records that a last padded_batch pads to their batch's longest, and its batch size."""
    dataset = before(dataset, ONE_FOR_ONE)
    shapes = [spec.shape[1:] for spec in tf.nest.flatten(dataset.element_spec)]
    if kind_of(dataset) != "PaddedBatch" or all(shape.is_fully_defined() for shape in shapes):
        return None
    return sources(dataset)[0], int(stage_of(dataset).setting)
