"""Which audit a folder holds.

One description serves the store's comparison, the names of folders and a result's settings. A
setting that an older folder lacks counts as its default, so a new one strands no folder.
"""

import dataclasses
import enum
import hashlib
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tfaudit.mechanism.neighbours import Neighbours
from tfaudit.trials import functions

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"

VERSION = 2  # Raised when a stored part changes its meaning, but not for a new one.
_UNKNOWN = object()


class Role(enum.Flag):
    """What a part of an identity decides."""

    BINDS = enum.auto()  # A folder that holds another value is refused.
    NAMES = enum.auto()  # Another value gets another default folder.
    SHOWN = enum.auto()  # A result's settings hold it.

    TRIALS = BINDS | NAMES | SHOWN  # The trials depend on it.
    # Stored trials can answer another question, but at a price: a first try must not weaken the
    # real audit unasked.
    QUESTION = NAMES | SHOWN
    DIGEST = BINDS | NAMES


@dataclasses.dataclass(frozen=True)
class Part:
    """One setting or digest.

    Attributes:
        default: its value before it existed. With none, a folder that lacks it is not compared.
        secret: the records' secret, if the value tells of records that are not public.
    """

    value: object
    role: Role = Role.TRIALS
    default: object = _UNKNOWN
    secret: bytes = dataclasses.field(default=b"", repr=False)

    @property
    def stored(self) -> Json:
        return _digest(plain(self.value), self.secret)[:16] if self.secret else plain(self.value)

    def agrees(self, stored: object) -> bool:
        if stored is _UNKNOWN:
            return self.default is stored or plain(self.default) == plain(self.value)
        return stored in (self.stored, plain(self.value))  # The oldest folders conceal nothing.


class Identity(dict[str, Part]):
    """All that describes one audit, by name."""

    def having(self, role: Role) -> "Identity":
        return Identity({key: part for key, part in self.items() if role in part.role})

    def settings(self) -> dict[str, Json]:
        """As result.json holds them."""
        return {key: plain(part.value) for key, part in self.having(Role.SHOWN).items()}

    def stored(self) -> dict[str, Json]:
        """As the store holds it."""
        return {"version": VERSION} | {k: p.stored for k, p in self.having(Role.BINDS).items()}

    def differences(self, stored: Mapping[str, Json]) -> list[str]:
        """The parts in which a stored identity is that of another audit."""
        return [k for k, part in self.items() if not part.agrees(stored.get(k, _UNKNOWN))]

    def objections(self, stored: Mapping[str, Json]) -> dict[str, str]:
        """Why its trials cannot be taken, in words. A part that we do not know fails closed."""
        was = {key: plain(part.default) for key, part in self.items()} | dict(stored)
        now = {key: self[key].stored for key in self.having(Role.BINDS).differences(stored)}
        now |= {k: None for k in stored if k not in (*self, "version") and stored[k] is not None}
        return {key: f"{key} was {was[key]!r} and is now {now[key]!r}" for key in now}

    def name(self) -> str:
        """A digest to which defaults add nothing, and which tells nothing of private records."""
        named = sorted(
            (key, plain(part.value))
            for key, part in self.having(Role.NAMES).items()
            if not part.secret and plain(part.value) != plain(part.default)
        )
        return _digest(json.loads(json.dumps(named), parse_int=float))  # 1 and 1.0 are the same.


def setting(default: object, about: str, role: Role = Role.TRIALS) -> Any:
    """A field of a dataclass, with the help of its flag and its role in an identity."""
    return dataclasses.field(default=default, metadata={"help": about, "role": role})


def parts_of(settings: "DataclassInstance") -> dict[str, Part]:
    """One for each field, so that a new field needs no word anywhere else."""
    return {
        f.name: Part(getattr(settings, f.name), f.metadata.get("role", Role.TRIALS), f.default)
        for f in dataclasses.fields(settings)
    }


def plain(value: object) -> Json:
    """As JSON holds it. Code and arrays appear by name only: digests tell those apart."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (list, tuple)):
        return [plain(part) for part in value] or None
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return value.name if isinstance(value, Neighbours) else functions.label(value)


def _digest(value: Json, secret: bytes = b"") -> str:
    return hashlib.sha256(secret + json.dumps(value).encode()).hexdigest()
