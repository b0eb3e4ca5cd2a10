"""The fast path: layers' calls replaced during one trace, and the proof that this lost nothing."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfaudit.dp.gradients import graphs, group_norm
from tfaudit.dp.gradients.forms import Form
from tfaudit.dp.gradients.rules import Rule, rule_for
from tfaudit.dp.gradients.scope import ExampleScope
from tfaudit.dp.layers import unique_layers
from tfaudit.internals import replaced


class InexactError(Exception):
    """A shortcut would lose part of the gradient, so the general path must be taken."""


class Use(NamedTuple):
    """One call of a layer with a rule. `describe(inputs, gradient at output)` gives its form."""

    variable: keras.Variable
    describe: Callable[[tf.Tensor, tf.Tensor], Form]
    inputs: tf.Tensor
    output: tf.Tensor


class Shortcuts:
    """A shortcut is exact if the loss sees nothing of the call but its output. A gradient
    penalty, for one, also reads the weight on its way back through the layer."""

    def __init__(self, scope: ExampleScope, tape: tf.GradientTape) -> None:
        self.uses: list[Use] = []
        self._scope, self._tape, self._graph = scope, tape, tf.compat.v1.get_default_graph()
        self._inner: list[tuple[tf.Tensor, int]] = []  # With how many operations read each.

    def calls(
        self, model: keras.Layer, known: Iterable[tuple[keras.Layer, tf.Tensor]]
    ) -> Iterator[tuple[keras.Layer, Callable[..., Any]]]:
        """Layers, and what stands in for their `call`. `known` layers have given their output."""
        for layer in unique_layers(model):
            with self._scope:  # Under LoRA, looking at the kernel computes it.
                rule = rule_for(layer)
            if rule:
                yield layer, functools.partial(self._with_rule, layer, layer.call, rule)
            elif group_norm.applies(layer):
                yield layer, functools.partial(self._group_norm, layer, layer.call)
        for layer, output in known:
            yield layer, functools.partial(_only_answer, [output[None]])

    def require_exact(self) -> None:
        if any(len(tensor.consumers()) != readers for tensor, readers in self._inner):
            raise InexactError

    def _applies_to(self, inputs: Any) -> bool:
        # Tensors cannot leave the body of a loop or a branch, and shortcuts need static shapes.
        here = tf.compat.v1.get_default_graph() is self._graph
        return here and isinstance(inputs, tf.Tensor) and inputs.shape.is_fully_defined()

    def _seal(self, source: tf.Tensor, output: tf.Tensor) -> None:
        inner = (tensor for tensor in graphs.descendants(source) if tensor is not output)
        self._inner += [(tensor, len(tensor.consumers())) for tensor in inner]

    def _with_rule(
        self, layer: Any, plain_call: Any, rule: Rule, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        variable = getattr(layer, rule.weight)
        weight = self._scope.get_current_value(variable)
        if weight is None or not self._applies_to(inputs):
            return plain_call(inputs, *args, **kwargs)
        hidden, activation = tf.stop_gradient(weight), getattr(layer, "activation", None)
        with (
            self._scope.reading(variable, hidden),
            replaced(layer, "activation", keras.activations.linear),
        ):
            output = plain_call(inputs, *args, **kwargs)
        self._seal(hidden, output)
        self._tape.watch(output)
        self.uses.append(Use(variable, functools.partial(rule.describe, layer), inputs, output))
        return activation(output) if activation else output

    def _group_norm(self, layer: Any, plain_call: Any, inputs: Any, mask: Any = None) -> tf.Tensor:
        if mask is not None or not self._applies_to(inputs) or inputs.shape[0] != 1:
            return plain_call(inputs, mask=mask)
        source = tf.identity(inputs)
        scale, offset = (weight.value[None, None] for weight in (layer.gamma, layer.beta))
        output = group_norm.normalize(layer, source, scale, offset)
        self._seal(source, output)
        return output


def _only_answer(answers: list[tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
    if not answers:  # The layer has another use, which may have taken the answer.
        raise InexactError
    return answers.pop()
