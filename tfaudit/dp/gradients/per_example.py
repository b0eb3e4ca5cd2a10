"""Per-example gradients of any Keras model.

The loss is traced for one example and then vectorized, so no layer can mix examples. Where a
layer has a rule, its weight is hidden from the tape during that layer's call, and the rule
describes the gradient from the call's input and output. Every other use of any weight (custom
layers, loops, tied weights) reaches the tape, which is the general path.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.dp.gradients import graphs
from tfaudit.dp.gradients.forms import Explicit, Form
from tfaudit.dp.gradients.scope import ExampleScope
from tfaudit.dp.gradients.shortcuts import InexactError, Shortcuts
from tfaudit.dp.gradients.trunk import find_trunk, run_trunk
from tfaudit.dp.validation import layer_problems, refuse, trace_problems
from tfaudit.errors import SettingError
from tfaudit.internals import NOT_INLINED, nodes_of, replaced

Loss = Callable[[Any], tf.Tensor]
"""Calls the model on a batch (any nest of tensors) and returns its loss."""


class _Trace(NamedTuple):
    """The gradients of one example as a graph, and what it takes to run that on many."""

    function: Callable[..., Any]
    is_random: bool
    vectorizes: bool


def example_gradients(
    model: keras.Layer,
    loss: Loss,
    weights: Sequence[tf.Tensor],
    batch: Any,
    keys: tf.Tensor,
    inputs: Any = None,
) -> list[Form]:
    """The cheapest form of each trainable variable's gradients, at `weights`.

    Args:
        keys: [examples, 2], so that each example has its own Dropout masks and other draws.
        inputs: what `loss` will give the model. Knowing it lets a trunk run unvectorized.
    """
    refuse(layer_problems(model))
    places = {id(variable): at for at, variable in enumerate(model.trainable_variables)}

    def value_of(variable: keras.Variable) -> tf.Tensor:
        return (
            weights[places[id(variable)]]
            if id(variable) in places
            else tf.convert_to_tensor(variable)
        )

    fits = tf.is_tensor(inputs) and inputs.shape.rank == 4
    trunk = find_trunk(model) if fits else []
    for_each = functools.partial(_for_each, model, loss, weights, batch, keys)

    # oneDNN pairs a pooling with its gradient only if it meets them in order. Inlined into a loop,
    # that order is left to chance, and the unpaired gradient is 15 times slower.
    @tf.function(autograph=False, experimental_attributes=NOT_INLINED)
    def through_trunk() -> list[list[Form]]:
        outputs, backward = run_trunk(trunk, value_of, inputs)
        uses, [upstream] = for_each(known=[(trunk[-1], outputs)])
        for variable, form in backward(upstream):
            if id(variable) in places:
                uses[places[id(variable)]].append(form)
        return uses

    try:
        uses = through_trunk() if trunk else for_each()[0]
    except InexactError:
        uses = for_each(fast=False)[0]
    return [
        _joined(parts, math.prod(w.shape), keys) for parts, w in zip(uses, weights, strict=True)
    ]


def _joined(parts: list[Form], size: int, keys: tf.Tensor) -> Form:
    if not parts:
        return Explicit(tf.zeros([tf.shape(keys)[0], size]))
    if len(parts) == 1:
        return parts[0].cheapest(size)
    # The uses of a shared weight must be added before their norm is taken.
    return Explicit(tf.add_n([part.explicit(size) for part in parts]))


def _for_each(
    model: keras.Layer,
    loss: Loss,
    weights: Sequence[tf.Tensor],
    batch: Any,
    keys: tf.Tensor,
    known: Sequence[tuple[keras.Layer, tf.Tensor]] = (),
    fast: bool = True,
) -> tuple[list[list[Form]], list[tf.Tensor]]:
    """For each trainable variable, one form for each use; and the gradients at `known` outputs."""
    arguments = [batch, keys, [output for _, output in known]]
    specs = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), arguments)
    trace = _trace(model, loss, weights, [layer for layer, _ in known], specs, fast)
    if not trace.is_random:  # So that the keys need not be computed.
        arguments[1] = tf.zeros([tf.shape(tf.nest.flatten(batch)[0])[0], 2], keys.dtype)
    if trace.vectorizes:
        return tf.vectorized_map(lambda row: trace.function(*row), tuple(arguments), warn=False)
    outputs = trace.function.structured_outputs  # type: ignore[attr-defined]
    results = tf.nest.map_structure(tf.TensorSpec.from_tensor, outputs)
    return tf.map_fn(
        lambda row: trace.function(*row), tuple(arguments), fn_output_signature=results
    )


def _trace(
    model: keras.Layer,
    loss: Loss,
    weights: Sequence[tf.Tensor],
    known_layers: list[keras.Layer],
    specs: Any,
    fast: bool,
) -> _Trace:
    variables, facts = model.trainable_variables, {}

    def one_example(example: Any, key: tf.Tensor, known_outputs: list[tf.Tensor]) -> Any:
        scope, graph = ExampleScope(model, key, weights), tf.compat.v1.get_default_graph()
        watched = [scope.get_current_value(variable) for variable in variables]
        with (
            tf.GradientTape(watch_accessed_variables=False) as tape,
            contextlib.ExitStack() as changes,
        ):
            tape.watch([watched, known_outputs])
            shortcuts = Shortcuts(scope, tape)
            known = zip(known_layers, known_outputs, strict=True)
            for layer, call in shortcuts.calls(model, known) if fast else ():
                changes.enter_context(replaced(layer, "call", call))
            total = scope.run(loss, tf.nest.map_structure(lambda part: part[None], example))

        nodes = nodes_of(graph)
        refuse(trace_problems(model, scope, graph, nodes))
        shortcuts.require_exact()
        # TensorFlow cannot vectorize the gradient of a loop or a branch, for XLA or with masks.
        facts["vectorizes"] = not (
            graphs.has_control_flow(nodes) or graphs.has_varying_shapes(graph)
        )
        facts["is_random"] = scope.draws > 0

        sources = [watched, [use.output for use in shortcuts.uses], known_outputs]
        general, at_outputs, at_known = tape.gradient(total, sources)
        forms: dict[int, list[Form]] = {id(variable): [] for variable in variables}
        for use, gradient in zip(shortcuts.uses, at_outputs, strict=True):
            if gradient is not None:
                form = use.describe(_float32(use.inputs), _float32(gradient))
                forms[id(use.variable)].append(form)
        for variable, gradient in zip(variables, general, strict=True):
            if gradient is not None:
                size = math.prod(variable.shape)
                forms[id(variable)].append(Explicit(tf.reshape(_float32(gradient), [size])))
        if not any(forms.values()) and all(gradient is None for gradient in at_known):
            raise SettingError("The loss does not depend on any trainable weight of the model.")
        pairs = zip(known_outputs, at_known, strict=True)
        return list(forms.values()), [tf.zeros_like(out) if g is None else g for out, g in pairs]

    return _Trace(tf.function(one_example, autograph=False).get_concrete_function(*specs), **facts)


def _float32(values: Any) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    return tf.cast(values, tf.float32) if values.dtype.is_floating else values
