"""Two ways to let any Keras optimizer apply a noisy gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfaudit import internals
from tfaudit.dp.step import Tensors
from tfaudit.dp.validation import validate_strategy

Gradient = Callable[[Tensors], Tensors]


class UpdateRule(Protocol):
    """What follows the noise. Its state is whatever a loop must carry from step to step."""

    def weights(self, state: Tensors) -> Tensors: ...

    def advance(self, state: Tensors, gradient: Gradient) -> Tensors: ...


def replica() -> tuple[int, int]:
    """This replica's number, and how many there are."""
    context = tf.distribute.get_replica_context()
    return int(tf.get_static_value(context.replica_id_in_sync_group)), context.num_replicas_in_sync


@dataclasses.dataclass(frozen=True)
class InPlace:
    """Updates the model's and the optimizer's own variables, so it carries no state."""

    model: keras.Model
    optimizer: keras.Optimizer

    def weights(self, state: Tensors) -> Tensors:
        return [tf.convert_to_tensor(variable.value) for variable in self.model.trainable_variables]

    def advance(self, state: Tensors, gradient: Gradient) -> Tensors:
        strategy = self.model.distribute_strategy
        if strategy.num_replicas_in_sync > 1:
            strategy.run(lambda: self.on_replica(gradient))
        else:
            self.on_replica(gradient)
        return state

    def on_replica(self, gradient: Gradient) -> None:
        validate_strategy(tf.distribute.get_strategy(), self.model, self.optimizer)
        variables, replicas = self.model.trainable_variables, tf.distribute.get_replica_context()
        part = gradient(self.weights([]))
        if replicas.num_replicas_in_sync == 1:
            self.optimizer.apply(part, variables)
            return

        # On a replica, Keras would clip or accumulate that replica's part, which lacks the noise.
        def apply_once(strategy: tf.distribute.Strategy, totals: Any) -> None:
            with internals.already_merged(strategy):
                self.optimizer.apply(strategy.experimental_local_results(totals)[0], variables)

        replicas.merge_call(apply_once, (replicas.all_reduce("SUM", part),))


class Stateless:
    """Updates no variable, so that models can be stacked. It takes the optimizer for its own.

    Its state is the trainable weights, and then the optimizer's variables.
    """

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer) -> None:
        self._trainable, self._optimizer = model.trainable_variables, optimizer
        internals.make_stateless(optimizer)
        optimizer.build(self._trainable)
        self.slots = [variable.numpy() for variable in optimizer.variables]

    def weights(self, state: Tensors) -> Tensors:
        return state[: len(self._trainable)]

    def advance(self, state: Tensors, gradient: Gradient) -> Tensors:
        gradients = gradient(self.weights(state))
        return self._after(state, lambda: self._optimizer.apply(gradients, self._trainable))

    def with_learning_rate(self, state: Tensors, rate: tf.Tensor) -> Tensors:
        return self._after(state, lambda: setattr(self._optimizer, "learning_rate", rate))

    def finished(self, state: Tensors) -> Tensors:
        """The weights that training ends with: their moving average, if one is kept."""
        if not self._optimizer.use_ema:
            return self.weights(state)
        finish = self._optimizer.finalize_variable_values
        return self.weights(self._after(state, lambda: finish(self._trainable)))

    def _after(self, state: Tensors, change: Callable[[], object]) -> Tensors:
        variables = [*self._trainable, *self._optimizer.variables]
        scope = keras.StatelessScope(list(zip(variables, state, strict=True)))

        def both(condition: tf.Tensor, **branches: Callable[[], Any]) -> Any:
            """A scope cannot take updates out of a branch, so take both and choose."""
            before, outcomes = scope.state_mapping, []
            for name in ("true_fn", "false_fn"):
                scope.state_mapping = dict(before)
                outcomes.append((branches[name](), scope.state_mapping))
            value, scope.state_mapping = tf.nest.map_structure(
                lambda a, b: a if a is b else tf.where(condition, a, b), *outcomes
            )
            return value

        with scope, internals.branching_by(both):
            change()
            return [tf.convert_to_tensor(variable.value) for variable in variables]
