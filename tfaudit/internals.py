"""Every private part of Keras and TensorFlow that tfaudit relies on, each with a test of its own.

After an upgrade, look here first. Importing this file imports neither library.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

NOT_INLINED = {"_noinline": True}
"""The `experimental_attributes` of a tf.function that must stay a function of its own."""


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute, past Keras's tracking."""
    plain: Any = type if isinstance(owner, type) else object
    before = vars(owner).get(name, replaced)
    plain.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if before is replaced:
            plain.__delattr__(owner, name)
        else:
            plain.__setattr__(owner, name, before)


# Keras


def layers_in(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """Each once, without the layer itself. Only models list their layers publicly."""
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def cause_of(error: Exception) -> str:
    """Keras puts an error's cause in bold, below a line that only names the layer."""
    return str(error).split("\x1b[1m")[-1].split("\x1b[0m")[0].strip()


def own_trainable_variables(layer: keras.Layer) -> list[keras.Variable]:
    return list(layer._trainable_variables)


def was_given_vocabulary(lookup: keras.Layer) -> bool:
    return bool(lookup._has_input_vocabulary)


def compiled_losses(model: keras.Model) -> list[keras.losses.Loss]:
    """The loss of each output, once a loss has been computed."""
    return [part.loss for part in model._compile_loss._flat_losses]


def strategy_of(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


def make_stateless(optimizer: keras.Optimizer) -> None:
    """Removes TensorFlow's methods, which write past a StatelessScope. Build it after."""
    import keras
    from keras.src.backend.tensorflow.optimizer import TFOptimizer
    from keras.src.optimizers.base_optimizer import BaseOptimizer

    names = vars(TFOptimizer).keys() & vars(BaseOptimizer).keys()
    methods = {name: vars(BaseOptimizer)[name] for name in names if not name.startswith("__")}
    plain = type("Plain", (keras.Optimizer,), methods)
    optimizer.__class__ = type(type(optimizer).__name__, (type(optimizer), plain), {})


def branching_by(choose: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """`keras.ops.cond` becomes `choose(condition, true_fn=…, false_fn=…)`."""
    import tensorflow as tf

    return replaced(tf.__internal__.smart_cond, "smart_cond", choose)


def loading_state() -> tuple[dict[str, Any], bool]:
    """The objects of an open `custom_object_scope`, and whether saved `Lambda` layers may load."""
    from keras.src.backend.common.global_state import get_global_attribute as read

    return read("custom_objects_scope_dict", {}), read("safe_mode_saving") is False


# Tracing


def takes_resource(operation_type: str) -> bool:
    """Whether it reads or writes a variable, a table or a queue."""
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    arguments = getattr(op_def_registry.get(operation_type), "input_arg", ())
    return any(argument.type == tf.resource.as_datatype_enum for argument in arguments)


def nodes_of(graph: tf.Graph) -> list[Any]:
    """Its nodes, and those of its loops, branches and called functions."""
    whole = graph.as_graph_def()
    return [*whole.node, *(node for inner in whole.library.function for node in inner.node_def)]


def traced_graphs(function: Any) -> list[tf.Graph]:
    return [trace.graph for trace in function._list_all_concrete_functions()]


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Runs the body of users' tf.functions in place. A trace would keep its weights and seeds."""
    import tensorflow as tf

    kind, autograph = type(tf.function(len)), tf.__internal__.autograph
    call = kind.__call__

    def inlined(function: Any, *args: Any, **kwargs: Any) -> Any:
        body, status = function.python_function, autograph.control_status_ctx()
        if str(getattr(body, "__module__", "")).split(".")[0] in ("keras", "tensorflow"):
            return call(function, *args, **kwargs)
        if function._autograph:
            body = autograph.tf_convert(body, type(status)(type(status.status).ENABLED))
        return body(*args, **kwargs)

    return replaced(kind, "__call__", inlined)


def around_custom_gradients(
    around: Callable[[], contextlib.AbstractContextManager[None]],
) -> contextlib.AbstractContextManager[None]:
    """Traces each inside `around()`. Those that only recompute, to save memory, are unwrapped."""
    import tensorflow as tf
    from tensorflow.python.ops import custom_gradient

    decorate = custom_gradient._graph_mode_decorator

    def traced(function: Any, args: Any, kwargs: Any) -> Any:
        code = getattr(function, "__code__", None)
        if code and code in tf.recompute_grad.__code__.co_consts:
            return inspect.getclosurevars(function).nonlocals["f"](*args, **kwargs)
        with around():
            return decorate(function, args, kwargs)

    return replaced(custom_gradient, "_graph_mode_decorator", traced)


def loop_counters(outermost: tf.Graph) -> Iterator[tf.Tensor]:
    """Of the loops that are being traced inside that graph."""
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    while graph is not outermost and hasattr(graph, "outer_graph"):
        if type(graph).__name__ == "WhileBodyFuncGraph":
            yield graph.get_operations()[0].outputs[0]
        graph = graph.outer_graph


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """On several replicas, Keras and TensorFlow would divide a loss by their number."""
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    before, graph._distribution_strategy_stack = graph._distribution_strategy_stack, []
    try:
        yield
    finally:
        graph._distribution_strategy_stack = before


def already_merged(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Lets an optimizer apply once for all replicas."""
    return replaced(strategy.extended, "_use_merge_call", lambda: False)


def checkpoint_listener(receive: Callable[[Any], None]) -> object:
    """Stands where a checkpoint has a variable of any shape, and hands its value on."""
    import tensorflow as tf

    class Listener(tf.__internal__.tracking.Trackable):  # type: ignore[name-defined]
        """Saves an empty array."""

        def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
            return {"VARIABLE_VALUE": tf.zeros(0, tf.float64)}

        def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
            if len(value := tensors["VARIABLE_VALUE"].numpy()):
                receive(value)

    return Listener()


# tf.data, which offers no public view of a pipeline


class Stage(NamedTuple):
    """One step of a tf.data pipeline.

    Attributes:
        kind: "Map", "Batch", "Shuffle" and so on.
        sources: the data sets whose records it reads.
        functions: those that it calls: each as it was given, and as it was traced.
        setting: a Repeat's count, a Batch's size, a TensorSlice's arrays, or whether a Shuffle
            draws a new order each time.
    """

    kind: str
    sources: list[tf.data.Dataset]
    functions: list[tuple[Callable[..., Any], Any]]
    setting: Any


def stage_of(dataset: Any) -> Stage:
    names = ("_count", "_batch_size", "_tensors", "_reshuffle_each_iteration")
    return Stage(
        type(dataset).__name__.lstrip("_").removesuffix("Dataset"),
        list(getattr(dataset, "_data_inputs", None) or dataset._inputs()),
        [(wrapped._func, wrapped.function) for wrapped in dataset._functions()],
        next((vars(dataset)[name] for name in names if name in vars(dataset)), None),
    )
