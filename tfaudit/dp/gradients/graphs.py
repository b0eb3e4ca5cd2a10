"""What a traced graph does, in its loops, branches and called functions too."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfaudit.internals import takes_resource

# Any other operation on a variable, a table or a queue is taken to change it.
_READS = (
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("LookupTableFindV2", "LookupTableSizeV2", "VarIsInitializedOp"),
)


def writes(nodes: Iterable[Any]) -> list[str]:
    """The names of the nodes that may store something for later."""
    return [node.name for node in nodes if node.op not in _READS and takes_resource(node.op)]


def has_control_flow(nodes: Iterable[Any]) -> bool:
    return any(node.op.endswith(("While", "If", "Case")) for node in nodes)


def has_varying_shapes(graph: tf.Graph) -> bool:
    """Whether some tensor's size is known only once the data is."""
    return any(
        not tensor.shape.is_fully_defined() and tensor.dtype != tf.resource and tensor.consumers()
        for op in graph.get_operations()
        for tensor in op.outputs
    )


def descendants(source: tf.Tensor) -> list[tf.Tensor]:
    """The tensor, and all that has been computed from it so far."""
    found, pending = {source.ref(): source}, [source]
    while pending:
        for op in pending.pop().consumers():
            new = {tensor.ref(): tensor for tensor in op.outputs if tensor.ref() not in found}
            found |= new
            pending += new.values()
    return list(found.values())
