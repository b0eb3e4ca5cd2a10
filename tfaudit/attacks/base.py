"""What an attack is given, and what it gives back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from tfaudit.attacks.geometry import quiet_directions
from tfaudit.errors import SettingError
from tfaudit.mechanism.neighbours import Change, Neighbours
from tfaudit.trials.jobs import Query

if TYPE_CHECKING:
    from tfaudit.attacks.frozen import Split

ValidRange = tuple[float, float] | None


@dataclasses.dataclass(frozen=True)
class AttackerView:
    """The clean data and the untrained model. The attacker may know both.

    Attributes:
        classes: the name of each of the model's outputs.
        model: None where the trainer takes arrays.
    """

    x: np.ndarray
    y: np.ndarray
    classes: tuple[Any, ...]
    model: Any = None
    split: "Split | None" = None
    _quiet: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)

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

        Norms are multiples of a typical record's. The result is kept, so a sweep pays once.
        """
        self.require_continuous_inputs()
        if (key := (count, norms, valid_range)) not in self._quiet:
            directions = quiet_directions(self.matrix, count)
            wanted = np.multiply.outer(np.array(norms, np.float32) * self.typical_norm, directions)
            wanted = wanted.reshape(-1, directions.shape[1])
            inputs = self.split.reach(wanted, self.x, valid_range) if self.split else wanted
            inputs = inputs.reshape(len(norms), count, *self.x.shape[1:])
            self._quiet[key] = within(inputs, valid_range)
        return self._quiet[key]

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

    def label(self, name: Any) -> int:
        if name not in self.classes:
            raise SettingError(
                f"Unknown label {name!r}. The classes are {list(self.classes)[:12]}."
            )
        return self.classes.index(name)


class AttackContext(NamedTuple):
    """What varies from audit to audit of one target.

    `clean_logits(inputs)` trains one model on clean data, apart from all trials, and queries it.
    """

    neighbours: Neighbours
    rng: np.random.Generator
    clean_logits: Callable[[np.ndarray], np.ndarray]


class Candidate(NamedTuple):
    """One poison. A poison of size k is its first k records.

    Attributes:
        flipped: the labels that the other side holds under `flip`.
        score: from the logits at the query's queries to a number; higher means "present".
        about: what the report says of it, where it may show the poison.
        unit: the size of `score`, where that tells of the records. A report divides by it.
    """

    poison: Change
    flipped: np.ndarray
    query: Query
    score: Callable[[np.ndarray], Any]
    about: dict[str, Any]
    unit: float = 1.0

    def sides(self, size: int, neighbours: Neighbours) -> tuple[Change, Change]:
        """The data set with the poison and the one without. Both have the clean data's size."""
        return self.poison[:size], neighbours.other_side(self.poison[:size], self.flipped[:size])


class Attack:
    """A paired attack. Calibration picks one of its candidates.

    Attributes:
        tune: whether calibration may fit a score of its own to what the query reads.
    """

    name: ClassVar[str]
    tune: bool = False

    def sizes(self) -> tuple[int, ...]:
        """The poison sizes that are tried unless the user names some."""
        return (1, 2, 4, 8)

    def candidates(
        self, target: AttackerView, context: AttackContext, size: int
    ) -> list[Candidate]:
        raise NotImplementedError


def checked_range(valid_range: Any) -> ValidRange:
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


def log_odds(logits: np.ndarray, labels: Any) -> np.ndarray:
    """Each row's logit of its label against all other classes together."""
    own = np.arange(logits.shape[1]) == np.reshape(labels, (-1, 1))
    others = np.where(own, -np.inf, logits)
    return np.where(own, logits, 0).sum(1) - np.logaddexp.reduce(others, axis=1)


def losses(logits: np.ndarray, labels: Any) -> np.ndarray:
    return -special.log_expit(log_odds(logits, labels))


def contrast(queries: list[float], classes: int, label: int, rival: int) -> np.ndarray:
    """Weights on logits: the label against its rival, weighted over the queries."""
    return np.outer(queries, np.eye(1, classes, label) - np.eye(1, classes, rival)).astype(
        np.float32
    )
