"""Everything about an audit besides the model, the data, the training run and the attack."""

# ruff: noqa: RUF009 (`setting` makes a dataclass field)

import dataclasses
import os
import pathlib
from collections.abc import Callable, Sequence

import numpy as np

from tfaudit import trainers
from tfaudit.errors import SettingError, require_choice, require_count, require_number
from tfaudit.mechanism.config import MAX_GROUP_SIZE
from tfaudit.mechanism.neighbours import ADD, NEIGHBOURS, Neighbours, neighbours_named
from tfaudit.trials.functions import FileFunction
from tfaudit.trials.identity import Role, setting
from tfaudit.trials.pools.local import find_interpreter

STARTS = ("fixed", "random", "known", "crafted")
ACCESS = ("weights", "outputs", "checkpoints")
CLAIMS = ("mechanism", "epsilon")
MAX_TRIALS = 1_000_000
DEFAULT_TRIALS = 500

Folder = str | os.PathLike[str] | None
Trainer = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of `tfaudit.audit`, each of which is also a flag. To add one, add a field here
    and its type to `Keywords`. If trials depend on it, its default must be how audits
    behaved before it."""

    init: str = setting("fixed", "The start: fixed, random, known or crafted.")
    init_scale: float = setting(1.0, "Multiplies the random starting weights.")
    neighbours: Neighbours = setting(ADD, f"How the data sets differ: {', '.join(NEIGHBOURS)}.")
    access: str = setting(
        "weights", "What the test sees: the final weights, only outputs, or all checkpoints."
    )
    poison_size: Sequence[int] = setting(
        (), "The sizes that a paired audit chooses from. By default 1,2,4,8."
    )
    trials: int | None = setting(
        None,
        f"The most models in the bound. By default as the pool needs, or {DEFAULT_TRIALS} a side.",
        Role.QUESTION,
    )
    calibration_trials: int | None = setting(None, "Models a side and size for all choices.")
    alpha: float = setting(0.05, "The chance that the lower bound is wrong.")
    delta: float = setting(1e-5, "The δ of both bounds.")
    claimed_epsilon: float | None = setting(
        None, "The claim, for these neighbours. By default the accountant's.", Role.QUESTION
    )
    claims: str = setting(
        "mechanism",
        "What is claimed: the config's DP-SGD (mechanism), or only epsilon.",
        Role.SHOWN,
    )
    time_budget: float | None = setting(
        None, "Seconds for the audit. It runs as many trials as fit.", Role.QUESTION
    )
    stop_early: bool = setting(True, "Stop once the claim is refuted.", Role.SHOWN)
    seed: int = setting(0, "All randomness of the audit derives from it.")
    # These two bind by the trainer's digest, so that a file may move.
    trainer: Trainer | None = setting(
        None, "FILE.py:FUNCTION or tf_privacy:NAME. By default the built-in engine.", Role.SHOWN
    )
    python: str | None = setting(None, "The interpreter that runs the trainer.", Role.SHOWN)
    workers: int | None = setting(
        None, "Processes that train. By default one for each core, where that pays.", Role.SHOWN
    )
    trial_timeout: float | None = setting(None, "Seconds until a trainer is hung.", Role.SHOWN)
    ray_address: str | None = setting(None, "The Ray cluster that trains.", Role.SHOWN)
    output_dir: Folder = setting(
        None, "Gets the trials and the report. By default under tfaudit-results/.", Role.SHOWN
    )
    include_records: bool = setting(
        False,
        "Let the outputs hold the poison and the class names, from which your records can be read.",
        Role.QUESTION,
    )
    reuse: bool | None = setting(
        None,
        "Go on from stored trials. By default yes, unless they are a finished audit of your code.",
        Role.SHOWN,
    )

    @property
    def folder(self) -> pathlib.Path | None:
        return pathlib.Path(self.output_dir).expanduser() if self.output_dir else None

    @property
    def claims_mechanism(self) -> bool:
        return self.claims == "mechanism"

    @property
    def sees_steps(self) -> bool:
        return self.access == "checkpoints"

    @property
    def asks_for_pairs(self) -> bool:
        """Whether one of them is a setting that only paired trials need."""
        return bool(
            self.poison_size
            or self.calibration_trials
            or self.neighbours.flips
            or self.init == "crafted"
        )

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
        require_choice("claims", self.claims, CLAIMS)
        if self.init == "crafted" and self.init_scale != 1:
            raise SettingError("A crafted start sets its own scale: leave init_scale at 1.")
        sizes = several(self.poison_size)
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


def several(numbers: float | Sequence[float] | None) -> list[float]:
    return [] if numbers is None else list(np.ravel(np.array(numbers, object)))


def resolve_trainer(trainer: Trainer | str, python: str | None) -> Trainer:
    if python:
        find_interpreter(os.fspath(python))
    if isinstance(trainer, str):
        if trainer.startswith("tf_privacy:"):
            trainer = os.path.join(trainers.__path__[0], trainer.replace(":", ".py:"))
        return FileFunction.parse(trainer)
    if not callable(trainer):
        raise SettingError(f"trainer must be a function or FILE.py:FUNCTION, not {trainer!r}.")
    return FileFunction.of(trainer) if python and not isinstance(trainer, FileFunction) else trainer
