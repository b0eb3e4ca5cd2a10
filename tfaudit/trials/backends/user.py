"""Runs trials with a user's trainer. This code also runs in the trainer's own environment."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import inspect
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tfaudit.errors import TrainerError
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.backends import blanks
from tfaudit.trials.backends.keras_state import KerasSettings
from tfaudit.trials.backends.seeding import Seeder, reseed_layers
from tfaudit.trials.functions import label, loaded
from tfaudit.trials.jobs import Arm, FinishedJob, Job, Observation, Start, TrainingSetup

if TYPE_CHECKING:
    from tfaudit.trials.backends.checkpoints import Checkpoints, Replay

KERAS_FORM = "train(model, loss, x, y, config)"
ARRAY_FORM = "train(x, y, config)"
_NO_STEPS = (
    "access=checkpoints needs the weights after each step, and the trainer showed none. Only "
    "tfaudit.make_private(model).fit(…) shows them, on the given model and in the trainer's own "
    "process. Train with that, or use access=weights."
)
_TRIALS_PER_CLEARING = 16  # Clearing drops compiled kernels, which take time to come back.


def takes(trainer: Any, arguments: int) -> bool:
    try:
        inspect.signature(trainer).bind(*range(arguments))
    except TypeError:
        return False
    return True


def load_trainer(trainer: Any, form: str) -> Any:
    function = loaded(trainer)
    if not takes(function, form.count(",") + 1):
        raise TrainerError(
            f"{label(trainer)}{inspect.signature(function)} cannot be called as {form}."
        )
    return function


def train_in_place(trainer: Any, model: Any, loss: Any, x: Any, y: Any, config: DPConfig) -> None:
    returned = trainer(model, loss, x, y, config)
    # Silently auditing an untrained model would be false comfort.
    if hasattr(returned, "get_weights") and not any(
        mine is theirs for mine in model.weights for theirs in returned.weights
    ):
        raise TrainerError(
            "The trainer returned another model. It must train the given one in place."
        )


def _digest(arrays: list[np.ndarray]) -> int:
    data = b"".join(array.tobytes() for array in arrays)
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "big")


def _clear_keras() -> None:
    """Frees what Keras and TensorFlow keep of past models."""
    if "keras" in sys.modules:
        clear = sys.modules["keras"].backend.clear_session
        clear(False) if takes(clear, 1) else clear()  # Keras 3 would collect garbage twice.


class UserTrials:
    """Trains and observes the trials of a job, each with a new model and its own seeds."""

    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        in_keras = setup.build_model is not None
        if state := setup.keras_state:
            state.apply()
        self._trainer = load_trainer(setup.trainer, KERAS_FORM if in_keras else ARRAY_FORM)
        if state and state.settings != KerasSettings.current():
            raise TrainerError(
                f"Loading the trainer sets {KerasSettings.current()}, but the model was built "
                f"with {state.settings}. Change them in the model's builder instead."
            )
        self._trial = self._keras_trial if in_keras else self._array_trial
        if in_keras:
            from tfaudit.trials.backends.observer import Observer

            self._observer = Observer(setup)
            self._loss = blanks.masked_loss(setup.task)
        self._seeder, self._trials_run = Seeder(), 0
        self._effect_of_blanks = functools.cache(self._train_on_blanks)

    def __call__(self, job: Job) -> FinishedJob:
        began = time.perf_counter()
        observations = []
        for rng, deal in zip(job.rngs(), job.dealt()):
            # A copy for each trial: the trainer may shuffle or scale its data in place.
            x, y, change = self._setup.x.copy(), self._setup.y.copy(), job.arm.change
            x[change.slots], y[change.slots] = (
                change.x,
                np.where(change.absent, blanks.LABEL, change.y),
            )
            if deal is not None and self._setup.candidates is not None:
                x[deal.slots], y[deal.slots] = self._setup.candidates[deal.rows], deal.y
            observations.append(self._trial(job.arm, x, y, rng))
            self._trials_run += 1
            if self._trials_run % _TRIALS_PER_CLEARING == 0:
                _clear_keras()
            gc.collect()
            if self._trials_run == 1:  # What it traced and imported stays, so stop scanning it.
                gc.freeze()
        return FinishedJob(observations, time.perf_counter() - began, "the trainer's own")

    def _train(
        self,
        start: list[np.ndarray],
        x: np.ndarray,
        y: np.ndarray,
        config: DPConfig,
        rng: Any,
        show: Callable[[list[np.ndarray]], None] | None = None,
    ) -> tuple[Any, list[np.ndarray]]:
        """A new model after training, and its trainable weights. `fit` shows them on the way."""
        from tfaudit.dp.watching import watching

        model = self._observer.build()
        model.set_weights(self._setup.weights)
        for variable, weight in zip(model.trainable_variables, start):
            variable.assign(weight)
        reseed_layers(model.variables, rng)
        variables = list(model.trainable_variables)

        def weights() -> list[np.ndarray]:
            return [variable.numpy() for variable in variables]

        watched = watching(variables, lambda: show(weights())) if show else contextlib.nullcontext()
        with self._seeder.fresh(config, rng) as seeded, watched:
            train_in_place(self._trainer, model, self._loss, x, y, seeded)
        return model, weights()

    @functools.cached_property
    def _replay(self) -> Replay:
        from tfaudit.trials.backends.checkpoints import Replay

        return Replay(self._observer, self._setup.task)

    def _checkpoints(self, arm: Arm, start: list[np.ndarray]) -> Checkpoints:
        if not hasattr(self._observer.model, "stateless_call"):  # Keras 2 has no `fit` of ours.
            raise TrainerError(_NO_STEPS)
        from tfaudit.trials.backends.checkpoints import Checkpoints

        return Checkpoints(self._replay, arm, start)

    def _train_on_blanks(self, config: DPConfig) -> str | None:
        rng, x, y = np.random.default_rng(0), self._setup.x, self._setup.y
        start = self._observer.draw_start(Start(), rng)

        def train(config: DPConfig) -> np.ndarray:
            _, final = self._train(
                start, np.zeros_like(x), np.full_like(y, blanks.LABEL), config, rng
            )
            return np.concatenate([np.ravel(b - a) for a, b in zip(start, final)])

        return blanks.effect_of_blanks(train, config, self._loss.was_called)

    def _require_silent_blanks(self, config: DPConfig, final: list[np.ndarray]) -> None:
        effect = self._effect_of_blanks(config)
        if effect == "moves":
            raise TrainerError(f"Absent records move the trainer's weights. {blanks.CONTRACT}")
        if effect == "NaN" and not all(np.isfinite(weight).all() for weight in final):
            raise TrainerError(f"The trainer ends in NaN on absent records. {blanks.CONTRACT}")

    def _keras_trial(self, arm: Arm, x: np.ndarray, y: np.ndarray, rng: Any) -> Observation:
        start, has_blanks = self._observer.draw_start(arm.start, rng), arm.change.absent.any()
        checkpoints = self._checkpoints(arm, start) if arm.query.steps else None
        show = checkpoints.add_step if checkpoints else None
        try:
            model, final = self._train(start, x, y, arm.config, rng, show)
        except Exception as error:
            if has_blanks and not isinstance(error, TrainerError):
                raise RuntimeError(f"This trial had absent records. {blanks.CONTRACT}") from error
            raise
        if arm.config.noise_multiplier and all(map(np.array_equal, start, final)):
            raise TrainerError("The trainer left the model unchanged. It must train it in place.")
        if model.non_trainable_weights:  # Statistics that the trainer released count too.
            self._observer.model.set_weights(model.get_weights())
        if checkpoints is None:
            seen = self._observer.observe(arm.query, start if arm.start.known else None, final)
        elif checkpoints.steps:
            seen = checkpoints.observe(final)
        else:
            raise TrainerError(_NO_STEPS)
        if has_blanks:  # Only now: a trainer may keep what it compiled for its first config.
            self._require_silent_blanks(arm.config, final)
        return seen._replace(digest=_digest(final))

    def _array_trial(self, arm: Arm, x: np.ndarray, y: np.ndarray, rng: Any) -> Observation:
        present = y != blanks.LABEL
        with self._seeder.fresh(arm.config, rng) as config:
            predict = self._trainer(x[present], y[present], config)
        if not callable(predict):
            raise TrainerError(
                f"The trainer returned {type(predict).__name__}, not a predict function."
            )
        setup, queries = self._setup, arm.query.queries
        if arm.query.candidates and setup.candidates is not None:
            queries = setup.candidates
        inputs = np.concatenate([queries, setup.x[setup.accuracy_rows]])
        outputs = np.asarray(predict(inputs), float)
        logits, rest = np.split(setup.task.read_predictions(outputs, len(inputs)), [len(queries)])
        accuracy = setup.task.utility(rest, setup.y[setup.accuracy_rows])
        return Observation(logits, accuracy, digest=_digest([outputs]))
