"""Everything about an audit besides the model, the data, the training run and the attack."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tfaudit import trainers
from tfaudit.data.records import did_you_mean
from tfaudit.errors import SettingError, require_choice, require_count, require_number
from tfaudit.mechanism.config import MAX_GROUP_SIZE
from tfaudit.mechanism.neighbours import ADD, Neighbours, neighbours_named
from tfaudit.trials.functions import FileFunction
from tfaudit.trials.pools.local import find_interpreter

STARTS = ("fixed", "random", "known", "crafted")
ACCESS = ("weights", "outputs")
MAX_TRIALS = 1_000_000
DEFAULT_TRIALS = 500


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keyword arguments of `tfaudit.audit`.

    Attributes:
        trials: models a side that enter the bound: 500, or as many as `time_budget` allows.
        calibration_trials: models a side for each poison size, on which all choices are made.
        poison_size: one size, or several to choose from. By default 1, 2, 4 and 8.
        alpha: the chance that the lower bound is wrong.
        delta: the δ of both bounds.
        neighbours: "add", "replace" or "flip".
        init: the start: "fixed", "random", "known" or "crafted".
        init_scale: multiplies the randomly drawn starting weights.
        access: what the test sees of a model: its "weights", or only its "outputs".
        claimed_epsilon: the claim for these neighbours. By default the accountant's ε.
        seed: all randomness of the audit derives from it.
        time_budget: seconds for the whole audit.
        stop_early: whether to stop once a violation is proven.
        trainer: your training function, or "FILE.py:FUNCTION". By default the built-in engine.
        python: the interpreter that runs the trainer.
        workers: processes that train. 0 keeps the built-in engine in this process.
        trial_timeout: seconds after which a trainer counts as hung.
        ray_address: the Ray cluster that trains.
        output_dir: keeps finished trials, result.json and report.html.
        include_records: whether the outputs may hold what your records can be read from: the
            poison, the class names and each canary's score.
        reuse: whether to go on from the trials in `output_dir`. By default it does, unless they
            are a finished audit of your own trainer, model builder or poison.
    """

    trials: int | None = None
    calibration_trials: int | None = None
    poison_size: Any = None
    alpha: float = 0.05
    delta: float = 1e-5
    neighbours: Neighbours = ADD
    init: str = "fixed"
    init_scale: float = 1.0
    access: str = "weights"
    claimed_epsilon: float | None = None
    seed: int = 0
    time_budget: float | None = None
    stop_early: bool = False
    trainer: Callable[..., Any] | str | None = None
    python: str | None = None
    workers: int | None = None
    trial_timeout: float | None = None
    ray_address: str | None = None
    output_dir: str | os.PathLike[str] | None = None
    include_records: bool = False
    reuse: bool | None = None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Settings":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - names:
            raise SettingError(f"Unknown setting {name!r}.{did_you_mean(name, names)}")
        return cls(**{k: v.item() if isinstance(v, np.generic) else v for k, v in keywords.items()})

    def __post_init__(self) -> None:
        for name, least, most in (
            ("trials", 1, MAX_TRIALS),
            ("calibration_trials", 2, MAX_TRIALS),
            ("workers", 0, 1024),
        ):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least, most)
        for name in ("claimed_epsilon", "time_budget", "trial_timeout"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), zero=name == "claimed_epsilon")
        for name in ("stop_early", "include_records", "reuse"):  # "no" would count as true.
            if getattr(self, name) not in (True, False, None):
                raise SettingError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        require_count("seed", self.seed, least=0, most=2**32 - 1)
        require_number("alpha", self.alpha, below=1)
        require_number("delta", self.delta, zero=True, below=1)
        require_number("init_scale", self.init_scale, zero=True)
        object.__setattr__(self, "neighbours", neighbours_named(self.neighbours))
        require_choice("init", self.init, STARTS)
        require_choice("access", self.access, ACCESS)
        if self.init == "crafted" and self.init_scale != 1:
            raise SettingError("A crafted start sets its own scale: leave init_scale at 1.")
        if self.poison_size is not None:
            sizes = np.ravel(np.array(self.poison_size, object)).tolist() or [None]
            for size in sizes:
                require_count("poison_size", size, most=MAX_GROUP_SIZE)
            object.__setattr__(self, "poison_size", tuple(sorted(set(map(int, sizes)))))
        self._check_who_trains()

    def _check_who_trains(self) -> None:
        if self.trainer is None and self.python:
            raise SettingError("python says where a trainer runs, but no trainer is given.")
        if self.python and self.ray_address:
            raise SettingError(
                "python and ray_address exclude each other: Ray runs its own Python."
            )
        if self.trainer is not None:
            if self.workers == 0:
                raise SettingError(
                    "A trainer runs in worker processes: workers must be at least 1."
                )
            object.__setattr__(self, "trainer", resolve_trainer(self.trainer, self.python))


def resolve_trainer(trainer: Any, python: str | None) -> Callable[..., Any]:
    if python:
        find_interpreter(os.fspath(python))
    if isinstance(trainer, str):
        if trainer.startswith("tf_privacy:"):
            trainer = os.path.join(trainers.__path__[0], trainer.replace(":", ".py:"))
        return FileFunction.parse(trainer)
    if not callable(trainer):
        raise SettingError(f"trainer must be a function or FILE.py:FUNCTION, not {trainer!r}.")
    return FileFunction.of(trainer) if python and not isinstance(trainer, FileFunction) else trainer
