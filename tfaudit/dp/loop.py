"""The training loop. `fit` and the trial engine both run this one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfaudit.dp.step import Batch, Fetch, Mechanism, PrivateStep, Tensors
from tfaudit.dp.updates import UpdateRule, replica


class Batches(NamedTuple):
    """A schedule on the device. Step t takes the rows from `offsets[t]` up to `offsets[t + 1]`.

    Attributes:
        fetch: from rows to their examples, and the share of the clip norm that each may use.
        longest: each step's largest batch among stacked models.
        added: from a step's number to gradients that no record stands for, each already clipped.
    """

    fetch: Fetch
    rows: tf.Tensor
    offsets: tf.Tensor
    longest: tf.Tensor | None = None
    added: Callable[[tf.Tensor], Tensors] | None = None

    def at(self, number: tf.Tensor) -> Batch:
        """This replica's part of a step."""
        index, count = replica()
        begin, end = (tf.gather(self.offsets, number + side) for side in (0, 1))
        begin, end = (begin + (end - begin) * (index + side) // count for side in (0, 1))
        longest = end - begin if self.longest is None else tf.gather(self.longest, number)
        return Batch(lambda at: self.fetch(tf.gather(self.rows, at)), begin, end, longest)


def train(
    step: PrivateStep,
    rule: UpdateRule,
    state: Tensors,
    batches: Batches,
    mechanism: Mechanism,
    secret: tf.Tensor,
    span: tuple[tf.Tensor, tf.Tensor],
    observe: Callable[[Any, tf.Tensor, Tensors], Any] | None = None,
    seen: Any = (),
) -> tuple[Tensors, Any]:
    """Takes the steps from a first up to a last. Returns the rule's state, and what was seen.

    After each step, `observe(seen, number, weights)` gives the new `seen`, any nest of tensors.
    """

    def one_step(number: tf.Tensor, state: Tensors, seen: Any) -> tuple[tf.Tensor, Tensors, Any]:
        def gradient(weights: Tensors) -> Tensors:
            leads = replica()[0] == 0
            means = step.gradient(weights, batches.at(number), mechanism, secret, number, leads)
            if batches.added is None or not leads:
                return means
            pairs = zip(means, batches.added(number), strict=True)
            return [mean + added / mechanism.batch_size for mean, added in pairs]

        state = rule.advance(state, gradient)
        return number + 1, state, observe(seen, number, rule.weights(state)) if observe else seen

    first, last = span
    _, state, seen = tf.while_loop(
        lambda number, *_: number < last, one_step, (first, state, seen), parallel_iterations=1
    )
    return state, seen
