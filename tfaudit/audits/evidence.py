"""The counts behind a lower bound: one class for each kind of audit, with its own words."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from tfaudit.bounds.lower import Counts
from tfaudit.bounds.measured import TradeOff

Stored = dict[str, Any]  # An object of result.json, as it was parsed.
EVIDENCE: dict[str, type["Evidence"]] = {}
_A_CANARY = "a canary: a planted record, made to be easy to find"
_USE_A_POOL = "The default attack, a pool of canaries, learns far more from as many models."
_FEW_MEMBERS = 20


class Evidence(Mapping[str, object]):
    """A frozen dataclass that also reads as the mapping in result.json. `kind` registers it.

    Attributes:
        title: what a report calls such an audit.
        planted: what the data holds or lacks, and `planted_is`, that word explained.
        scored: what there is one score for.
        models_per_trial: how many a trial adds to the evidence.
        at_ceiling: whether the test never erred.
        broken_models: those that ended in NaN.
        repeated_models: those left out for repeating others. None where nobody looked.
        shares_randomness: whether so many repeat that the audit is worth little.
        forfeited_models: those that count against the attack, because they were cut off and
            trained again.
        growth: (trials, ε) each time that the bound rose.
    """

    kind: ClassVar[str]
    title: ClassVar[str]
    planted: ClassVar[str] = "poison"
    planted_is: ClassVar[str] = "a poison: planted data, made to be easy to find"
    scored: ClassVar[str] = "models"
    models_per_trial: ClassVar[int] = 1
    at_ceiling: bool = False
    broken_models: int = 0
    repeated_models: int | None = None
    shares_randomness: bool = False
    forfeited_models: int = 0
    growth: Sequence[Sequence[float]] = ()
    poison_size: int = 1
    threshold: float | None = None

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            EVIDENCE[cls.kind] = cls

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        return cls(**stored)

    def to_stored(self) -> Stored:
        return vars(self)

    def __getitem__(self, key: str) -> object:
        return self.to_stored()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_stored())

    def __len__(self) -> int:
        return len(self.to_stored())

    @property
    def independent(self) -> bool:
        """Whether the scores are, so that a confidence band may be drawn from them."""
        return False

    @property
    def models_counted(self) -> int:
        """Those behind the bound. 0 if it does not know."""
        return 0

    def measured_trade_off(self, scores_with: np.ndarray, scores_without: np.ndarray) -> TradeOff:
        return TradeOff.of_scores(scores_with, scores_without)

    def sentence(self) -> str:
        raise NotImplementedError

    def cost(self, accuracy: float | None) -> str:
        """What the attack did to the training."""
        return ""

    def remedies(self) -> Iterator[str]:
        """What would make an audit like this stronger."""
        yield "Train more models, by raising trials."

    def cautions(self) -> Iterator[str]:
        if self.at_ceiling:
            yield "The test never erred, so the bound is at its ceiling:"
            yield "more trials would prove more."
        if self.broken_models:
            yield f"{self.broken_models} models ended in NaN. They count as evidence."
        if self.repeated_models:
            yield f"{self.repeated_models:,} models repeated others bit for bit,"
            yield "and could prove nothing. Trials seem to share their randomness:"
            yield "draw it from config.seed, or from the system."
        elif self.shares_randomness:
            yield "Some trials came out the same, bit for bit: their noise is not fresh."
        if self.forfeited_models:
            yield f"{self.forfeited_models:,} models were cut off in training. That may have"
            yield "depended on how they were going, so they count as wrong guesses."

    def difference(self, poison_sizes: Sequence[int]) -> str:
        """What one data set has, in audits with these sizes."""
        sizes = sorted(set(poison_sizes))
        return " or ".join(map(str, sizes)) + " poison record" + "s" * (sizes[-1] > 1)

    def ceiling_size(self, sizes_tried: Sequence[int] | None) -> int | None:
        """The poison size that the ceiling is for, where the audit chose one."""
        return None

    def about_poison(self) -> str:
        return ""

    def epsilon_sharing_alpha(self, audits: int, delta: float) -> float:
        """The lower bound, were its α shared among this many audits."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Hits(Evidence):
    """How many models scored above a threshold, with the poison and without it."""

    kind, title = "scores", "audit of scores"
    hits_with: int
    trials_with: int
    hits_without: int
    trials_without: int
    alpha: float
    poison_size: int
    threshold: float
    at_ceiling: bool
    broken_models: int

    @property
    def independent(self) -> bool:
        return not self.repeated_models

    @property
    def models_counted(self) -> int:
        return self.trials_with + self.trials_without

    def remedies(self) -> Iterator[str]:
        yield from super().remedies()
        if self.poison_size > 1:
            yield "A smaller poison can prove a higher ε."

    def sentence(self) -> str:
        return (
            f"The test flagged {self.hits_with:,} of {self.trials_with:,} models trained with "
            f"the poison, and {self.hits_without:,} of {self.trials_without:,} without it."
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PairedHits(Hits):
    """The hits of a paired audit, and what may be said of its `poison`. Only results of release
    0.2.0 have `looks`: the counts at which they took their bounds."""

    kind, title = "paired", "paired audit"
    models_per_trial = 2
    repeated_models: int | None = None
    shares_randomness: bool = False
    forfeited_models: int = 0
    growth: Sequence[Sequence[float]] = ()
    looks: Sequence[Counts] = ()
    poison: Mapping[str, object]

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        looks = [Counts(**look) for look in stored["looks"]]
        return super().from_stored({"growth": []} | stored | {"looks": looks})

    def to_stored(self) -> Stored:
        return vars(self) | {"looks": [look._asdict() for look in self.looks]}

    def remedies(self) -> Iterator[str]:
        yield from super().remedies()
        yield _USE_A_POOL

    def ceiling_size(self, sizes_tried: Sequence[int] | None) -> int:
        # 0.2.0, which did not look for repeats, gave the ceiling of the smallest size.
        return sizes_tried[0] if sizes_tried and self.repeated_models is None else self.poison_size

    def about_poison(self) -> str:
        return "".join(f" {k.replace('_', ' ').capitalize()}: {v}." for k, v in self.poison.items())

    def epsilon_sharing_alpha(self, audits: int, delta: float) -> float:
        shared = (look._replace(alpha=look.alpha / audits) for look in self.looks)
        return max(look.epsilon(delta, self.poison_size) for look in shared)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CoinGuesses(Evidence):
    """How well the canaries' coins were guessed. Their scores come from the same few models."""

    kind, title, planted, scored = "one run", "one-run audit", "canary", "canaries"
    planted_is = _A_CANARY
    canaries: int
    guesses: int
    correct: int
    at_ceiling: bool
    broken_models: int

    def sentence(self) -> str:
        return (
            f"A fair coin included each of {self.canaries:,} canaries. The test guessed on "
            f"{self.guesses:,} of them, and was right on {self.correct:,}."
        )

    def remedies(self) -> Iterator[str]:
        yield "One run can prove little. Plant more canaries, or use the default attack, a pool."

    def difference(self, poison_sizes: Sequence[int]) -> str:
        return "a canary"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PoolGuesses(Evidence):
    """How well the members of many models were guessed.

    Attributes:
        members: how many of the `candidates` joined a model, on average.
        records_displaced: how many of the data's own gave way to them and to the sampler's test.
        guesses: those of the rule that proved most, of which `correct` were right.
        trade_off: (false alarm rate, hit rate) for each rule.
        clean_accuracy: that of a few models without canaries.
    """

    kind, title, planted, scored = "pool", "pool audit", "canary", "canaries"
    planted_is = _A_CANARY
    models: int
    candidates: int
    members: float
    poison_size: int
    records_displaced: int
    guesses: int
    correct: int
    trade_off: Sequence[Sequence[float]]
    growth: Sequence[Sequence[float]]
    clean_accuracy: float
    at_ceiling: bool
    broken_models: int
    forfeited_models: int
    shares_randomness: bool

    @property
    def models_counted(self) -> int:
        return self.models

    def measured_trade_off(self, scores_with: np.ndarray, scores_without: np.ndarray) -> TradeOff:
        """The scores that are kept are only a small sample. A model of NaNs tests nothing."""
        tested = self.models - self.broken_models
        tests = tested * self.members, tested * (self.candidates - self.members)
        return TradeOff.through(np.array(self.trade_off, float), *tests)

    def sentence(self) -> str:
        who = f"Each of {self.models:,} models" if self.models > 1 else "One model"
        return (
            f"{who} got about {self.members:,.0f} of {self.candidates:,} canaries, by chance. "
            f"The attack said yes {self.guesses:,} times, with {self.correct:,} hits; luck gives "
            f"{self.guesses * self.members / self.candidates:,.1f}."
        )

    def cost(self, accuracy: float | None) -> str:
        words = f"The canaries displaced {self.records_displaced:,} records."
        if (
            accuracy is None
            or not np.isfinite(np.array([accuracy, self.clean_accuracy], float)).all()
        ):
            return words
        return (
            f"{words} Accuracy was {accuracy:.1%} with them, and roughly {self.clean_accuracy:.1%} "
            "without (from a few models, on at most 256 records)."
        )

    def remedies(self) -> Iterator[str]:
        yield from super().remedies()
        if self.members < _FEW_MEMBERS:
            yield "More records, or more features, make room for more canaries in each model."

    def difference(self, poison_sizes: Sequence[int]) -> str:
        return "a canary" if max(poison_sizes) == 1 else f"{max(poison_sizes)} copies of a canary"
