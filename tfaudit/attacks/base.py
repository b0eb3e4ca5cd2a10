"""The attack protocol: what an attack is given, and what it gives back."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from tfaudit.attacks.canaries import CanarySet
from tfaudit.attacks.geometry import quiet_directions
from tfaudit.attacks.lottery import Lottery
from tfaudit.errors import SettingError
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change, Neighbours
from tfaudit.tasks.base import Task
from tfaudit.tasks.classification import Classification
from tfaudit.trials.jobs import Query, Start

if TYPE_CHECKING:
    import keras

    from tfaudit.attacks.frozen import FrozenSplit

ValidRange = tuple[float, float] | None
_Kept = TypeVar("_Kept")


@dataclasses.dataclass(frozen=True)
class AttackerView:
    """The clean data and the untrained model. The attacker may know both.

    Attributes:
        classes: the name of each of the model's outputs.
        model: None where the trainer takes arrays.
        split: its frozen front and its trainable rest, if it has both.
        task: how its outputs are read.
    """

    x: np.ndarray
    y: np.ndarray
    classes: tuple[object, ...]
    model: "keras.Model | None" = None
    split: "FrozenSplit | None" = None
    task: Task = dataclasses.field(default_factory=lambda: Classification(2))
    _kept: dict[object, object] = dataclasses.field(default_factory=dict)

    def remembered(self, key: object, make: Callable[[], _Kept]) -> _Kept:
        """What `make` gave for this key, so that the audits of a sweep pay once."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(_Kept, self._kept[key])

    @property
    def keras_model(self) -> "keras.Model":
        if self.model is None:
            raise SettingError("This attack needs a Keras model, not a trainer that takes arrays.")
        return self.model

    def embed(self, inputs: np.ndarray) -> np.ndarray:
        """Inputs as the first trainable layer sees them."""
        return self.split.embed(inputs) if self.split else inputs

    @functools.cached_property
    def features(self) -> np.ndarray:
        return self.embed(self.x)

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        return self.features.reshape(len(self.x), -1)

    @functools.cached_property
    def typical_norm(self) -> float:
        return float(np.sqrt(np.einsum("ij,ij->i", self.matrix, self.matrix)).mean()) or 1.0

    def quiet_inputs(
        self, count: int, norms: tuple[float, ...], valid_range: ValidRange
    ) -> np.ndarray:
        """Inputs along the lowest-variance directions: [norms, count, ...].

        Norms are multiples of a typical record's.
        """
        self.require_continuous_inputs()

        def make() -> np.ndarray:
            directions = quiet_directions(self.matrix, count)
            wanted = np.multiply.outer(np.array(norms, np.float32) * self.typical_norm, directions)
            wanted = wanted.reshape(-1, directions.shape[1])
            inputs = self.split.reach(wanted, self.x, valid_range) if self.split else wanted
            return within(inputs.reshape(len(norms), count, *self.x.shape[1:]), valid_range)

        return self.remembered((count, norms, valid_range), make)

    @functools.cached_property
    def _takes_ids(self) -> bool:
        if self.model is None:
            return False
        from tfaudit.attacks.lookups import looks_inputs_up

        return looks_inputs_up(self.model, self.x)

    def require_continuous_inputs(self) -> None:
        if self._takes_ids:
            raise SettingError(
                "This attack makes up inputs, but the model looks its inputs up, as an Embedding "
                "does. Use a poison of your own, gradient canaries or the membership attack."
            )

    def origin(self, valid_range: ValidRange) -> np.ndarray:
        """One input of zeros, or as near as is valid."""
        return within(np.zeros_like(self.x[:1]), valid_range)

    def label(self, name: object) -> int:
        if name not in self.classes:
            raise SettingError(
                f"Unknown label {name!r}. The classes are {list(self.classes)[:12]}."
            )
        return self.classes.index(name)


class AttackContext(NamedTuple):
    """What varies from audit to audit of one model and its data.

    Attributes:
        rng: the source of all that the attack draws, so that the same seed gives the same poison.
        clean_logits: trains one model on clean data, apart from all trials, and queries it.
        size: how many records one poison must have. 0 leaves that to a pool.
        start: where training starts, unless that is crafted for each candidate.
        config: the training that is claimed.
    """

    neighbours: Neighbours
    rng: np.random.Generator
    clean_logits: Callable[[np.ndarray], np.ndarray]
    size: int = 1
    start: Start = Start()
    config: DPConfig = DPConfig()


class Candidate(NamedTuple):
    """One poison. A poison of size k is its first k records.

    Attributes:
        flipped: the labels that the other side holds under `flip`.
        score: from the logits at the query's inputs to a number; higher means "present".
        about: what the report says of it, where it may show the poison.
        unit: the size of `score`, where that tells of the records. A report divides by it.
    """

    poison: Change
    flipped: np.ndarray
    query: Query
    score: Callable[[np.ndarray], float]
    about: dict[str, object]
    unit: float = 1.0

    def sides(self, size: int, neighbours: Neighbours) -> tuple[Change, Change]:
        """The data set with the poison and the one without. Both have the clean data's size."""
        return self.poison[:size], neighbours.other_side(self.poison[:size], self.flipped[:size])


class Attack:
    """Says what two data sets differ in, and how to test for it. A subclass defines `plan`.

    Attributes:
        name: as in `--attack`, and in the report. By default the class's own.
        design: the experiment that it plans for: "pool", "paired" or "one run".
        white_box: whether it reads or pushes single weights, which only the engine lets it do.
        runs: how many models a one-run attack trains.
        tune: whether calibration may fit a score of its own to what the query reads.
    """

    name: ClassVar[str]
    design: ClassVar[str] = "paired"
    white_box: ClassVar[bool] = False
    runs: ClassVar[int] = 1
    tune: bool = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def plan(
        self, view: AttackerView, context: AttackContext
    ) -> Sequence[Candidate] | CanarySet | Lottery:
        """For paired trials, the candidates that calibration picks from. For one run, canaries.
        For a pool, a lottery."""
        raise SettingError(f"The {self.name} attack must define plan(self, view, context).")

    def sizes(self) -> tuple[int, ...]:
        """The poison sizes that paired trials try, unless the user names some."""
        return (1, 2, 4, 8)

    def crafted_start(self, view: AttackerView) -> list[np.ndarray]:
        """The trainable weights for a one-run attack. A paired one's follow from its poison."""
        raise SettingError(f"There is no crafted start for the {self.name} attack.")

    def options(self) -> dict[str, object]:
        """The arguments that make this attack again. A result's `settings` show them."""
        return {key: getattr(self, key) for key in self.defaults() if hasattr(self, key)}

    @classmethod
    def defaults(cls) -> dict[str, object]:
        """Each argument of the class, with its default or else None."""
        arguments = inspect.signature(cls).parameters.values()
        return {a.name: None if a.default is a.empty else a.default for a in arguments}


def checked_range(valid_range: Sequence[float] | None) -> ValidRange:
    if valid_range is None:
        return None
    try:
        low, high = map(float, valid_range)
    except (TypeError, ValueError):
        low = high = 0.0
    if not low < high:
        raise SettingError(f"valid_range must be two numbers, low then high, not {valid_range!r}.")
    return low, high


def within(inputs: np.ndarray, valid_range: ValidRange) -> np.ndarray:
    return (np.clip(inputs, *valid_range) if valid_range else inputs).astype(np.float32)


def log_odds(logits: np.ndarray, labels: ArrayLike) -> np.ndarray:
    """Each row's logit of its label against all other classes together."""
    own = np.arange(logits.shape[1]) == np.reshape(labels, (-1, 1))
    others = np.where(own, -np.inf, logits)
    return np.where(own, logits, 0).sum(1) - np.logaddexp.reduce(others, axis=1)


def losses(logits: np.ndarray, labels: ArrayLike) -> np.ndarray:
    return -special.log_expit(log_odds(logits, labels))


def contrast(queries: list[float], classes: int, label: int, rival: int) -> np.ndarray:
    """Weights on logits: the label against its rival, weighted over the queries."""
    return np.outer(queries, np.eye(1, classes, label) - np.eye(1, classes, rival)).astype(
        np.float32
    )
