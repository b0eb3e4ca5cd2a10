"""Attacks for one training run: many canaries, each of which a fair coin includes or leaves out."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from tfaudit.attacks import base
from tfaudit.attacks.base import AttackContext, AttackerView, Candidate, ValidRange
from tfaudit.errors import SettingError, require_count
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Observation, Query, Start

MAX_CANARIES = 10_000_000
_REFERENCE_RECORDS = 1000


class CanarySet(NamedTuple):
    """Canaries, planned before any coin is thrown.

    Attributes:
        include: from the coins to the changed records and the gradient canaries' pushes.
        score: one number for each canary; higher means "included".
        runs: how many models are trained, each with coins of its own.
        guesses_all: whether every score above 0 is a guess of "included".
        own_noise: whether each coin is sure to pass through Gaussian noise of its own.
    """

    size: int
    include: Callable[[np.ndarray], tuple[Change, np.ndarray | None]]
    query: Query
    score: Callable[[Observation], np.ndarray]
    runs: int = 1
    guesses_all: bool = False
    own_noise: bool = False


@dataclasses.dataclass(frozen=True)
class OneRunAttack:
    """`count` canaries; by default as many as suit the data and the model."""

    name: ClassVar[str]
    runs: ClassVar[int] = 1
    count: int | None = None

    def __post_init__(self) -> None:
        if self.count is not None:
            require_count("The number of canaries", self.count, least=2, most=MAX_CANARIES)

    def plan(self, target: AttackerView, context: AttackContext, start: Start) -> CanarySet:
        raise NotImplementedError

    def count_within(self, default: int, most: int, limited_by: str) -> int:
        if (self.count or 2) > most:
            raise SettingError(f"There is room for {most:,} canaries, {limited_by}.")
        return self.count or max(min(default, most), 2)


def _either(present: Change, absent: Change) -> Callable[[np.ndarray], tuple[Change, None]]:
    def include(coins: np.ndarray) -> tuple[Change, None]:
        return present[coins] + absent[~coins[: len(absent.slots)]], None

    return include


@dataclasses.dataclass(frozen=True)
class InputCanaries(OneRunAttack):
    """Records along many low-variance directions, with random labels. For any trainer."""

    name = "canaries"
    valid_range: ValidRange = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "valid_range", base.checked_range(self.valid_range))

    def plan(self, target: AttackerView, context: AttackContext, start: Start) -> CanarySet:
        records, features = target.matrix.shape
        default = min(features // 2, records // 8, 1000)
        count = self.count_within(
            default, min(features, records // 2), "by the features and half the records"
        )
        points = target.quiet_inputs(count, (1.0,), self.valid_range)[0]
        classes = len(target.classes)
        labels = context.rng.integers(classes, size=count)
        flipped = (labels + context.rng.integers(1, classes, size=count)) % classes
        slots = context.rng.choice(records, count, replace=False)
        query = Query(np.concatenate([points, target.origin(self.valid_range)]))

        def lift(logits: np.ndarray) -> np.ndarray:
            moved = logits[:-1] - logits[-1]
            own, rival = (moved[np.arange(count), which] for which in (labels, flipped))
            return own - (rival if context.neighbours.flips else moved.mean(1))

        def score(seen: Observation) -> np.ndarray:
            return lift(seen.logits) - (0 if seen.start_logits is None else lift(seen.start_logits))

        candidate = Candidate(Change(slots, points, labels), flipped, query, lift, {})
        return CanarySet(count, _either(*candidate.sides(count, context.neighbours)), query, score)


@dataclasses.dataclass(frozen=True)
class Membership(OneRunAttack):
    """The baseline of Yeom et al.: a real record counts as a member if its loss is under the
    mean training loss. Ten models, each with coins of its own."""

    name = "membership"
    runs = 10

    def plan(self, target: AttackerView, context: AttackContext, start: Start) -> CanarySet:
        if context.neighbours.flips:
            raise SettingError("The membership attack has no labels to flip: use add or replace.")
        count = self.count_within(1000, len(target.x) // 2, "half the records")
        order = context.rng.permutation(len(target.x))
        # The mean loss comes from records that are always in, so it tells nothing of the coins.
        slots, queried = order[:count], order[: count + _REFERENCE_RECORDS]
        query = Query(target.x[queried])

        def score(seen: Observation) -> np.ndarray:
            losses = base.losses(seen.logits, target.y[queried])
            return losses[count:].mean() - losses[:count]

        members = Change(slots, target.x[slots], target.y[slots])
        others = Change(slots, target.x[order[-count:]], target.y[order[-count:]])
        absent = context.neighbours.other_side(members, members.y, others)
        return CanarySet(count, _either(members, absent), query, score, self.runs, guesses_all=True)


@dataclasses.dataclass(frozen=True)
class GradientCanaries(OneRunAttack):
    """Each canary's gradient is one clip norm on a weight of its own, where clean gradients are
    smallest. The score is that weight's change. Only for the built-in trainer."""

    name = "gradient_canaries"

    def count_for(self, target: AttackerView) -> int:
        weights = sum(int(np.prod(v.shape)) for v in target.model.trainable_variables)
        return self.count_within(
            min(weights // 2, 500_000), weights, "one for each trainable weight"
        )

    def plan(self, target: AttackerView, context: AttackContext, start: Start) -> CanarySet:
        count = self.count_for(target)
        coordinates = np.sort(np.argsort(_clean_activity(target, start), kind="stable")[:count])
        nothing = Change.none(target.x)
        left_out = -1 if context.neighbours.flips else 0
        return CanarySet(
            count,
            lambda coins: (nothing, np.where(coins, 1, left_out)),
            Query(target.origin(None), coordinates=coordinates),
            lambda seen: -np.asarray(seen.weight_changes),
            own_noise=True,
        )


def _clean_activity(target: AttackerView, start: Start) -> np.ndarray:
    """How strongly clean records pull on each trainable weight at the start."""
    import tensorflow as tf

    model = target.model
    weights = [
        tf.constant(w) for w in start.trainable or [v.numpy() for v in model.trainable_variables]
    ]
    activity: np.ndarray = np.zeros(1)
    for batch in np.array_split(target.x[:: max(len(target.x) // 256, 1)], 4):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outputs, _ = model.stateless_call(weights, model.non_trainable_variables, batch)
            size = tf.reduce_sum(tf.square(outputs))
        gradients = tape.gradient(size, weights, unconnected_gradients="zero")
        activity = activity + np.concatenate(
            [np.abs(tf.convert_to_tensor(g)).ravel() for g in gradients]
        )
    return activity
