"""Per-example gradients of any Keras model.

The loss is traced for one example and then vectorized, so no layer can mix examples. Where a
layer has a rule, its weight is hidden from the tape during that layer's call, and the rule
describes the gradient from the call's input and output. Every other use of any weight (custom
layers, loops, tied weights) reaches the tape, which is the general path.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfaudit.dp.forms import Explicit, Form
from tfaudit.dp.rules import Rule, rule_for
from tfaudit.dp.validation import refuse_state_changes, validate_layers, walk
from tfaudit.errors import SettingError

Loss = Callable[[Any], tf.Tensor]
"""Calls the model on a batch (any nest of tensors) and returns its loss."""


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    """The states of the model's random layers."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def has_loops(operations: Sequence[tf.Operation]) -> bool:
    return any(operation.type.endswith("While") for operation in operations)


def example_gradients(
    model: keras.Layer, loss: Loss, weights: Sequence[tf.Tensor], batch: Any, seeds: tf.Tensor
) -> list[Form]:
    """The cheapest form of each trainable variable's gradients, at `weights`.

    `seeds` is [examples, random layers, 2]: each example has its own Dropout masks.
    """
    validate_layers(model)
    uses = _for_each(functools.partial(_one_example, model, loss, weights), (batch, seeds))
    forms: list[Form] = []
    for weight, parts in zip(weights, uses, strict=True):
        size = math.prod(weight.shape)
        if len(parts) == 1:
            forms.append(parts[0].cheapest(size))
        else:  # The uses of a shared weight must be added before their norm is taken.
            forms.append(Explicit(tf.add_n([part.explicit(size) for part in parts])))
    return forms


def _for_each(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    specs = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), arguments)
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    if not has_loops(traced.graph.get_operations()):
        return tf.vectorized_map(lambda row: traced(*row), arguments, warn=False)
    # TensorFlow cannot vectorize the gradient of a loop, such as a long LSTM's, for XLA or masks.
    results = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
    return tf.map_fn(lambda row: traced(*row), arguments, fn_output_signature=results)


def _one_example(
    model: keras.Layer, loss: Loss, weights: Sequence[tf.Tensor], example: Any, seeds: tf.Tensor
) -> list[list[Form]]:
    """For each trainable variable, one form for each use."""
    variables = model.trainable_variables
    states = list(zip(seed_states(model), tf.unstack(seeds), strict=True))
    scope = keras.StatelessScope([*zip(variables, weights, strict=True), *states], collect_losses=True)
    watched = [scope.get_current_value(variable) for variable in variables]
    calls: list[tuple[keras.Layer, Rule, tf.Tensor, tf.Tensor]] = []

    with tf.GradientTape(watch_accessed_variables=False) as tape, contextlib.ExitStack() as taps:
        tape.watch(watched)
        for layer in {id(layer): layer for _, layer in walk(model)}.values():
            if rule := rule_for(layer):
                taps.enter_context(_tapped(layer, rule, scope, tape, calls))
        with scope:
            value = loss(tf.nest.map_structure(lambda part: part[None], example))
        total = tf.reduce_mean(tf.cast(value, tf.float32))
        for added in scope.losses:
            total += tf.reduce_sum(tf.cast(added, tf.float32))

    refuse_state_changes(
        (v.path for v in model.non_trainable_weights if scope.get_current_value(v) is not None),
        tf.compat.v1.get_default_graph().get_operations(),
    )
    general, at_outputs = tape.gradient(total, [watched, [call[3] for call in calls]])
    uses: dict[int, list[Form]] = {id(variable): [] for variable in variables}
    for (layer, rule, inputs, _), gradient in zip(calls, at_outputs, strict=True):
        if gradient is not None:
            form = rule.describe(layer, _float32(inputs), _float32(gradient))
            uses[id(getattr(layer, rule.weight))].append(form)
    if not any(uses.values()) and all(gradient is None for gradient in general):
        raise SettingError("The loss does not depend on any trainable weight of the model.")
    for variable, gradient in zip(variables, general, strict=True):
        if gradient is not None or not uses[id(variable)]:
            dense = tf.zeros(variable.shape) if gradient is None else _float32(gradient)
            uses[id(variable)].append(Explicit(tf.reshape(dense, [-1])))
    return list(uses.values())


def _float32(values: Any) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    return tf.cast(values, tf.float32) if values.dtype.is_floating else values


@contextlib.contextmanager
def _tapped(
    layer: keras.Layer, rule: Rule, scope: keras.StatelessScope, tape: tf.GradientTape, calls: list
) -> Iterator[None]:
    """Records each call of the layer, with its weight hidden from the tape."""
    graph = tf.compat.v1.get_default_graph()
    variable = getattr(layer, rule.weight)
    weight = scope.get_current_value(variable)
    plain_call, activation = layer.call, getattr(layer, "activation", None)

    @functools.wraps(plain_call)
    def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Tensors cannot leave the body of a loop, and rules need static shapes.
        in_loop = tf.compat.v1.get_default_graph() is not graph
        if in_loop or weight is None or not inputs.shape.is_fully_defined():
            return plain_call(inputs, *args, **kwargs)
        scope.add_update((variable, tf.stop_gradient(weight)))
        with _replaced(layer, "activation", keras.activations.linear):
            output = plain_call(inputs, *args, **kwargs)
        scope.add_update((variable, weight))
        tape.watch(output)
        calls.append((layer, rule, inputs, output))
        return activation(output) if activation else output

    with _replaced(layer, "call", call):
        yield


@contextlib.contextmanager
def _replaced(layer: keras.Layer, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute, past Keras's tracking."""
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
