"""Runs the epochs of one call of `fit`, and charges them to the ledger."""

import dataclasses
import time

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp import noise
from tfaudit.dp.keras.ledger import Charge, Ledger, new_tag
from tfaudit.dp.keras.statement import why_withheld
from tfaudit.dp.keras.training import Program
from tfaudit.dp.step import Mechanism
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.batches import draw_schedule
from tfaudit.mechanism.config import DPConfig

_STRETCH_SECONDS = 0.2  # Steps run in stretches about this long, unless a callback wants each one.
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_USED_UP = 0.99  # Past this share of a target, what is left buys almost only noise.


@dataclasses.dataclass
class FitCall:
    """One call of `fit`.

    Attributes:
        config: one epoch's batches. The clip norm and the noise come from the optimizer.
        steps: of one epoch.
        held_out: whether validation_split set the last records aside.
        rng: draws the batches and the secrets of the noise.
    """

    private: keras.Model
    program: Program
    ledger: Ledger
    config: DPConfig
    steps: int
    delta: float
    held_out: bool
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self._charges: dict[float, Charge] = {}  # By noise multiplier, the latest last.
        self._calibrated: float | None = None
        self._steered_by, self._repeats_left, self._stretch = "", 0, 1

    @property
    def has_trained(self) -> bool:
        return bool(self._charges)

    def plan(self, epochs: range, target_epsilon: float | None) -> None:
        """Call it once callbacks have restored what they will: that may bring charges."""
        spend = accounting.spend_of(self.config, self.steps)
        self._repeats_left = spend.repeats * len(epochs)
        if epochs.start:
            self.ledger.take_over_plan(self._repeats_left)
        if target_epsilon is None or not self._repeats_left:
            return
        charges = self.ledger.charges()
        spent = [charge.spend for charge in charges]
        if (before := accounting.epsilon_spent(spent, self.delta)) > _USED_UP * target_epsilon:
            raise SettingError(
                why_withheld(charges)
                or f"The budget is used up: of target_epsilon={target_epsilon:g}, {before:.3g} is "
                "spent already. The target counts all training of these weights, so raise it, or "
                "start from a new model."
            )
        planned = spend._replace(repeats=self._repeats_left)
        self._calibrated = accounting.noise_for(planned, target_epsilon, self.delta, spent=spent)

    def steer(self, by: str) -> None:
        """With `by`, the steps that are left are paid for even if they are never taken."""
        self._steered_by = by
        if self._charges:
            self._charge(next(reversed(self._charges)), 0)

    def abandon(self) -> None:
        """An error or an interruption is no choice that was made from the data."""
        self._repeats_left = 0
        self.steer(self._steered_by)

    def epoch(self, callbacks: keras.callbacks.CallbackList) -> float:
        """Trains for one epoch, and returns the ε spent by then."""
        private, whole = self.private, self._repeats_in(self.steps)
        schedule = tf.nest.map_structure(tf.constant, draw_schedule(self.config, self.rng))
        secret = tf.constant(noise.draw_secret(self.rng))
        stepwise = any(map(_wants_each_step, callbacks.callbacks))
        first, paid, at_end = 0, dict[float, int](), 0.0
        while first < self.steps and not private.stop_training:
            length = private.steps_per_execution if stepwise else self._stretch
            last = min(first + length, self.steps)
            callbacks.on_train_batch_begin(first)
            level = self._noise_multiplier()
            # Charged first, so that an interruption can never leave a step unpaid. A shuffled
            # pass is paid for at each level of noise that it meets.
            done, before = self._repeats_in(last), self._repeats_in(first + 1) - 1
            self._repeats_left -= done - self._repeats_in(first)
            self._charge(level, done - max(before, paid.get(level, 0)))
            paid[level] = done
            if not first:  # The bar shows where the epoch will end: accounting takes time.
                rest = accounting.spend_of(self.config)._replace(
                    noise_multiplier=level, repeats=0 if self._steered_by else whole - done
                )
                at_end = accounting.epsilon_spent([*self.ledger.spends(), rest], self.delta)
            mechanism = Mechanism.of(private.optimizer.l2_norm_clip, level, self.config.batch_size)
            began = time.perf_counter()
            self.program(schedule, tf.constant([first, last]), mechanism, secret)
            pace = (time.perf_counter() - began) / (last - first)
            self._stretch = max(min(int(_STRETCH_SECONDS / pace), 16 * self._stretch), 1)
            callbacks.on_train_batch_end(last - 1, {"epsilon": at_end})
            first = last
        self.ledger.stamp()
        spends = self.ledger.spends()  # This also tells the ledger the new weights.
        as_foreseen = first == self.steps and len(paid) == 1
        return at_end if as_foreseen else accounting.epsilon_spent(spends, self.delta)

    def _repeats_in(self, steps: int) -> int:
        return accounting.spend_of(self.config, steps).repeats

    def _noise_multiplier(self) -> float:
        """The optimizer's at this moment, which a callback may have changed."""
        return noise_multiplier(self.private.optimizer.noise_multiplier, self._calibrated)

    def _charge(self, level: float, repeats: int) -> None:
        if self._charges:  # Only the latest level holds the plan.
            self.ledger.charge(self._charges[next(reversed(self._charges))]._replace(planned=0))
        fixed_size = self.held_out or self.config.sampler.fixed_size
        blank = Charge(new_tag(), accounting.spend_of(self.config).rate, level, 0, fixed_size)
        charge = self._charges.pop(level, blank)
        taken = charge.repeats + repeats
        planned = taken + self._repeats_left if self._steered_by else 0
        self._charges[level] = charge._replace(
            repeats=taken, planned=planned, steered_by=self._steered_by
        )
        self.ledger.charge(self._charges[level])


def noise_multiplier(of_optimizer: float | None, of_target: float | None) -> float:
    given = [value for value in (of_optimizer, of_target) if value is not None]
    if len(given) != 1:
        raise SettingError("Give either the optimizer a noise_multiplier, or fit a target_epsilon.")
    return given[0]


def _wants_each_step(callback: keras.callbacks.Callback) -> bool:
    if (
        isinstance(callback, keras.callbacks.ProgbarLogger)
        or getattr(callback, "save_freq", None) == "epoch"
    ):
        return False
    default = keras.callbacks.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(default, hook)
        for hook in _BATCH_HOOKS
    )
