"""Runs trials with a user's trainer. This code also runs in the trainer's own environment."""

from __future__ import annotations

import functools
import gc
import hashlib
import inspect
import sys
import time
from typing import Any

import numpy as np

from tfaudit.config import DPConfig
from tfaudit.errors import TrainerError
from tfaudit.outputs import BLANK, cross_entropy, predictions_as_logits
from tfaudit.trials import blanks
from tfaudit.trials.functions import label, loaded
from tfaudit.trials.jobs import Arm, Done, Job, Observation, Start, Subject
from tfaudit.trials.keras_state import KerasSettings
from tfaudit.trials.seeding import Seeder, reseed_layers

KERAS_FORM = "train(model, loss, x, y, config)"
ARRAY_FORM = "train(x, y, config)"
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
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        in_keras = subject.build_model is not None
        if state := subject.keras_state:
            state.apply()
        self._trainer = load_trainer(subject.trainer, KERAS_FORM if in_keras else ARRAY_FORM)
        if state and state.settings != KerasSettings.current():
            raise TrainerError(
                f"Loading the trainer sets {KerasSettings.current()}, but the model was built "
                f"with {state.settings}. Change them in the model's builder instead."
            )
        self._trial = self._keras_trial if in_keras else self._array_trial
        if in_keras:
            from tfaudit.trials.bench import Bench

            self._bench = Bench(subject)
            self._loss = cross_entropy(subject.probabilities)
        self._seeder, self._trials_run = Seeder(), 0
        self._effect_of_blanks = functools.cache(self._train_on_blanks)

    def __call__(self, job: Job) -> Done:
        began = time.perf_counter()
        observations = []
        for rng in job.rngs():
            # A copy for each trial: the trainer may shuffle or scale its data in place.
            x, y, change = self._subject.x.copy(), self._subject.y.copy(), job.arm.change
            x[change.slots], y[change.slots] = change.x, change.y
            observations.append(self._trial(job.arm, x, y, rng))
            self._trials_run += 1
            if self._trials_run % _TRIALS_PER_CLEARING == 0:
                _clear_keras()
            gc.collect()
            if self._trials_run == 1:  # What it traced and imported stays, so stop scanning it.
                gc.freeze()
        return Done(observations, time.perf_counter() - began, "the trainer's own")

    def _train(
        self, start: list[np.ndarray], x: np.ndarray, y: np.ndarray, config: DPConfig, rng: Any
    ) -> tuple[Any, list[np.ndarray]]:
        """A new model after training, and its trainable weights."""
        model = self._bench.build()
        model.set_weights(self._subject.weights)
        for variable, weight in zip(model.trainable_variables, start):
            variable.assign(weight)
        reseed_layers(model.variables, rng)
        variables = list(model.trainable_variables)
        with self._seeder.fresh(config, rng) as seeded:
            train_in_place(self._trainer, model, self._loss, x, y, seeded)
        return model, [variable.numpy() for variable in variables]

    def _train_on_blanks(self, config: DPConfig) -> str | None:
        rng, x, y = np.random.default_rng(0), self._subject.x, self._subject.y
        start = self._bench.draw_start(Start(), rng)

        def train(config: DPConfig) -> np.ndarray:
            _, final = self._train(start, np.zeros_like(x), np.full_like(y, BLANK), config, rng)
            return np.concatenate([np.ravel(b - a) for a, b in zip(start, final)])

        return blanks.effect_of_blanks(train, config, self._loss.was_called)

    def _require_silent_blanks(self, config: DPConfig, final: list[np.ndarray]) -> None:
        effect = self._effect_of_blanks(config)
        if effect == "moves":
            raise TrainerError(f"Absent records move the trainer's weights. {blanks.CONTRACT}")
        if effect == "NaN" and not all(np.isfinite(weight).all() for weight in final):
            raise TrainerError(f"The trainer ends in NaN on absent records. {blanks.CONTRACT}")

    def _keras_trial(self, arm: Arm, x: np.ndarray, y: np.ndarray, rng: Any) -> Observation:
        start, has_blanks = self._bench.draw_start(arm.start, rng), BLANK in y
        try:
            model, final = self._train(start, x, y, arm.config, rng)
        except Exception as error:
            if has_blanks and not isinstance(error, TrainerError):
                raise RuntimeError(f"This trial had absent records. {blanks.CONTRACT}") from error
            raise
        if arm.config.noise_multiplier and all(map(np.array_equal, start, final)):
            raise TrainerError("The trainer left the model unchanged. It must train it in place.")
        if model.non_trainable_weights:  # Statistics that the trainer released count too.
            self._bench.model.set_weights(model.get_weights())
        seen = self._bench.observe(arm.probe, start if arm.start.known else None, final)
        if has_blanks:  # Only now: a trainer may keep what it compiled for its first config.
            self._require_silent_blanks(arm.config, final)
        return seen._replace(digest=_digest(final))

    def _array_trial(self, arm: Arm, x: np.ndarray, y: np.ndarray, rng: Any) -> Observation:
        present = y != BLANK
        with self._seeder.fresh(arm.config, rng) as config:
            predict = self._trainer(x[present], y[present], config)
        if not callable(predict):
            raise TrainerError(
                f"The trainer returned {type(predict).__name__}, not a predict function."
            )
        subject, queries = self._subject, arm.probe.queries
        inputs = np.concatenate([queries, subject.x[subject.accuracy_rows]])
        outputs = np.asarray(predict(inputs), float)
        shapes: list[tuple[int, ...]] = [(len(inputs), subject.classes)]
        shapes += [(len(inputs), 1), (len(inputs),)] if subject.classes == 2 else []
        if outputs.shape not in shapes:
            raise TrainerError(
                f"predict returned shape {outputs.shape} for {len(inputs)} inputs. Expected "
                f"{shapes[0]}: a logit or a probability for each class."
            )
        logits = predictions_as_logits(outputs)
        right = logits[len(queries) :].argmax(1) == subject.y[subject.accuracy_rows]
        return Observation(logits[: len(queries)], float(right.mean()), digest=_digest([outputs]))
