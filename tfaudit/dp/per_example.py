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

from tfaudit.dp import group_norm
from tfaudit.dp.forms import Explicit, Form
from tfaudit.dp.rules import Rule, rule_for
from tfaudit.dp.trunk import find_trunk, run_trunk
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
    model: keras.Layer,
    loss: Loss,
    weights: Sequence[tf.Tensor],
    batch: Any,
    seeds: tf.Tensor,
    inputs: Any = None,
) -> list[Form]:
    """The cheapest form of each trainable variable's gradients, at `weights`.

    Args:
        seeds: [examples, random layers, 2], so that each example has its own Dropout masks.
        inputs: what `loss` will give the model. Knowing it lets a trunk run unvectorized.
    """
    validate_layers(model)
    places = {id(variable): at for at, variable in enumerate(model.trainable_variables)}

    def value_of(variable: keras.Variable) -> tf.Tensor:
        return (
            weights[places[id(variable)]]
            if id(variable) in places
            else tf.convert_to_tensor(variable)
        )

    fits = tf.is_tensor(inputs) and inputs.shape.rank == 4
    trunk = find_trunk(model) if fits else []
    one_example = functools.partial(_one_example, model, loss, weights, trunk[-1:])

    # oneDNN pairs a pooling with its gradient only if it meets them in order. Inlined into a loop,
    # that order is left to chance, and the unpaired gradient is 15 times slower.
    @tf.function(autograph=False, experimental_attributes={"_noinline": True})
    def through_trunk() -> list[list[Form]]:
        outputs, backward = run_trunk(trunk, value_of, inputs)
        uses, [upstream] = _for_each(one_example, (batch, seeds, [outputs]))
        for variable, form in backward(upstream):
            if id(variable) in places:
                uses[places[id(variable)]].append(form)
        return uses

    uses = through_trunk() if trunk else _for_each(one_example, (batch, seeds, []))[0]
    return [
        _joined(parts, math.prod(w.shape), seeds) for parts, w in zip(uses, weights, strict=True)
    ]


def _joined(parts: list[Form], size: int, seeds: tf.Tensor) -> Form:
    if not parts:
        return Explicit(tf.zeros([tf.shape(seeds)[0], size]))
    if len(parts) == 1:
        return parts[0].cheapest(size)
    # The uses of a shared weight must be added before their norm is taken.
    return Explicit(tf.add_n([part.explicit(size) for part in parts]))


def _for_each(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    specs = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), arguments)
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    if not has_loops(traced.graph.get_operations()):
        return tf.vectorized_map(lambda row: traced(*row), arguments, warn=False)
    # TensorFlow cannot vectorize the gradient of a loop, such as a long LSTM's, for XLA or masks.
    results = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
    return tf.map_fn(lambda row: traced(*row), arguments, fn_output_signature=results)


def _one_example(
    model: keras.Layer,
    loss: Loss,
    weights: Sequence[tf.Tensor],
    known_layers: list[keras.Layer],
    example: Any,
    seeds: tf.Tensor,
    known_outputs: list[tf.Tensor],
) -> tuple[list[list[Form]], list[tf.Tensor]]:
    """For each trainable variable, one form for each use; and the gradients at known outputs."""
    variables = model.trainable_variables
    states = list(zip(seed_states(model), tf.unstack(seeds), strict=True))
    scope = keras.StatelessScope(
        [*zip(variables, weights, strict=True), *states], collect_losses=True
    )
    watched = [scope.get_current_value(variable) for variable in variables]
    calls: list[tuple[keras.Layer, Rule, tf.Tensor, tf.Tensor]] = []

    with tf.GradientTape(watch_accessed_variables=False) as tape, contextlib.ExitStack() as taps:
        tape.watch([watched, known_outputs])
        for layer in {id(layer): layer for _, layer in walk(model)}.values():
            if rule := rule_for(layer):
                taps.enter_context(_tapped(layer, rule, scope, tape, calls))
            elif group_norm.applies(layer):
                taps.enter_context(
                    _replaced(layer, "call", functools.partial(_group_norm, layer, layer.call))
                )
        for layer, output in zip(known_layers, known_outputs, strict=True):
            taps.enter_context(_replaced(layer, "call", _answering_once(layer.call, output[None])))
        with scope:
            value = loss(tf.nest.map_structure(lambda part: part[None], example))
        total = tf.reduce_mean(tf.cast(value, tf.float32))
        for added in scope.losses:
            total += tf.reduce_sum(tf.cast(added, tf.float32))

    refuse_state_changes(
        (v.path for v in model.non_trainable_weights if scope.get_current_value(v) is not None),
        tf.compat.v1.get_default_graph().get_operations(),
    )
    sources = [watched, [call[3] for call in calls], known_outputs]
    general, at_outputs, at_known = tape.gradient(total, sources)
    uses: dict[int, list[Form]] = {id(variable): [] for variable in variables}
    for (layer, rule, inputs, _), gradient in zip(calls, at_outputs, strict=True):
        if gradient is not None:
            form = rule.describe(layer, _float32(inputs), _float32(gradient))
            uses[id(getattr(layer, rule.weight))].append(form)
    for variable, gradient in zip(variables, general, strict=True):
        if gradient is not None:
            uses[id(variable)].append(Explicit(tf.reshape(_float32(gradient), [-1])))
    if not any(uses.values()) and all(gradient is None for gradient in at_known):
        raise SettingError("The loss does not depend on any trainable weight of the model.")
    pairs = zip(known_outputs, at_known, strict=True)
    return list(uses.values()), [tf.zeros_like(output) if g is None else g for output, g in pairs]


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


def _group_norm(layer: Any, plain_call: Any, inputs: tf.Tensor, mask: Any = None) -> tf.Tensor:
    if mask is not None or inputs.shape[0] != 1 or not inputs.shape.is_fully_defined():
        return plain_call(inputs, mask=mask)
    return group_norm.normalize(
        layer, inputs, layer.gamma.value[None, None], layer.beta.value[None, None]
    )


def _answering_once(plain_call: Any, answer: tf.Tensor) -> Any:
    answers = [answer]
    return lambda inputs: answers.pop() if answers else plain_call(inputs)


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
