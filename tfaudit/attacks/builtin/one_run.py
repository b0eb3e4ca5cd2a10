"""Attacks that need one training run, and no paired trials."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfaudit.attacks import base
from tfaudit.attacks.base import Attack, AttackContext, AttackerView, ValidRange
from tfaudit.attacks.canaries import CanarySet
from tfaudit.errors import SettingError, require_count
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Observation, Query, Start

MAX_CANARIES = 10_000_000
_REFERENCE_RECORDS = 1000


@dataclasses.dataclass(frozen=True)
class _Canaries(Attack):
    """`count` canaries; by default as many as suit the data and the model."""

    design = "one run"
    count: int | None = None

    def __post_init__(self) -> None:
        if self.count is not None:
            require_count("The number of canaries", self.count, least=2, most=MAX_CANARIES)

    def _count_within(self, default: int, most: int, limited_by: str) -> int:
        if (self.count or 2) > most:
            raise SettingError(f"There is room for {most:,} canaries, {limited_by}.")
        return self.count or max(min(default, most), 2)


def _either(present: Change, absent: Change) -> Callable[[np.ndarray], tuple[Change, None]]:
    def include(coins: np.ndarray) -> tuple[Change, None]:
        return present[coins] + absent[~coins[: len(absent.slots)]], None

    return include


@dataclasses.dataclass(frozen=True)
class InputCanaries(_Canaries):
    """Records along many low-variance directions, with random labels. For any trainer."""

    name = "canaries"
    valid_range: ValidRange = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "valid_range", base.checked_range(self.valid_range))

    def plan(self, view: AttackerView, context: AttackContext) -> CanarySet:
        records, features = view.matrix.shape
        default = min(features // 2, records // 8, 1000)
        count = self._count_within(
            default, min(features, records // 2), "by the features and half the records"
        )
        points = view.quiet_inputs(count, (1.0,), self.valid_range)[0]
        classes = len(view.classes)
        labels = context.rng.integers(classes, size=count)
        flipped = (labels + context.rng.integers(1, classes, size=count)) % classes
        slots = context.rng.choice(records, count, replace=False)
        query = Query(np.concatenate([points, view.origin(self.valid_range)]))

        def lift(logits: np.ndarray) -> np.ndarray:
            moved = logits[:-1] - logits[-1]
            own, rival = (moved[np.arange(count), which] for which in (labels, flipped))
            return own - (rival if context.neighbours.flips else moved.mean(1))

        def score(seen: Observation) -> np.ndarray:
            return lift(seen.logits) - (0 if seen.start_logits is None else lift(seen.start_logits))

        members = Change(slots, points, labels)
        absent = context.neighbours.other_side(members, flipped)
        return CanarySet(count, _either(members, absent), query, score)


@dataclasses.dataclass(frozen=True)
class Membership(_Canaries):
    """The baseline of Yeom et al.: a real record counts as a member if its loss is under the
    mean training loss. Ten models, each with coins of its own."""

    name = "membership"
    runs = 10

    def plan(self, view: AttackerView, context: AttackContext) -> CanarySet:
        if context.neighbours.flips:
            raise SettingError("The membership attack has no labels to flip: use add or replace.")
        count = self._count_within(1000, len(view.x) // 2, "half the records")
        order = context.rng.permutation(len(view.x))
        # The mean loss comes from records that are always in, so it tells nothing of the coins.
        slots, queried = order[:count], order[: count + _REFERENCE_RECORDS]
        query = Query(view.x[queried])

        def score(seen: Observation) -> np.ndarray:
            losses = base.losses(seen.logits, view.y[queried])
            return losses[count:].mean() - losses[:count]

        members = Change(slots, view.x[slots], view.y[slots])
        others = Change(slots, view.x[order[-count:]], view.y[order[-count:]])
        absent = context.neighbours.other_side(members, members.y, others)
        return CanarySet(count, _either(members, absent), query, score, self.runs, guesses_all=True)


@dataclasses.dataclass(frozen=True)
class GradientCanaries(_Canaries):
    """Each canary's gradient is one clip norm on a weight of its own, where clean gradients are
    smallest. The score is that weight's change. Only for the built-in trainer."""

    name = "gradient_canaries"
    white_box = True

    def _count_for(self, view: AttackerView) -> int:
        weights = sum(int(np.prod(v.shape)) for v in view.keras_model.trainable_variables)
        return self._count_within(
            min(weights // 2, 500_000), weights, "one for each trainable weight"
        )

    def crafted_start(self, view: AttackerView) -> list[np.ndarray]:
        from tfaudit.attacks import crafted

        return crafted.silence_units(view.keras_model, self._count_for(view))

    def plan(self, view: AttackerView, context: AttackContext) -> CanarySet:
        count = self._count_for(view)
        coordinates = np.sort(
            np.argsort(_clean_activity(view, context.start), kind="stable")[:count]
        )
        nothing = Change.none(view.x)
        left_out = -1 if context.neighbours.flips else 0
        return CanarySet(
            count,
            lambda coins: (nothing, np.where(coins, 1, left_out)),
            Query(view.origin(None), coordinates=coordinates),
            lambda seen: -np.asarray(seen.weight_changes),
            own_noise=True,
        )


def _clean_activity(view: AttackerView, start: Start) -> np.ndarray:
    """How strongly clean records pull on each trainable weight at the start."""
    import tensorflow as tf

    model = view.keras_model
    weights = [
        tf.constant(w) for w in start.trainable or [v.numpy() for v in model.trainable_variables]
    ]
    activity: np.ndarray = np.zeros(1)
    for batch in np.array_split(view.x[:: max(len(view.x) // 256, 1)], 4):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            outputs, _ = model.stateless_call(weights, model.non_trainable_variables, batch)
            size = tf.reduce_sum(tf.square(outputs))
        gradients = tape.gradient(size, weights, unconnected_gradients="zero")
        activity = activity + np.concatenate(
            [np.abs(tf.convert_to_tensor(g)).ravel() for g in gradients]
        )
    return activity
