"""Labelled records as checked arrays."""

import dataclasses
import difflib
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfaudit.data.labels import encode
from tfaudit.errors import SettingError, require_count

MAX_VALUES = 500_000_000  # 2 GB of float32. An audit holds a few copies.


@dataclasses.dataclass(frozen=True)
class Records:
    """Inputs in float32, labels from 0, and each label's name."""

    x: np.ndarray
    y: np.ndarray
    classes: tuple[Any, ...]
    name: str | None = None
    label_column: str | None = None  # The column or array of a file that gave the labels.
    public_digest: bytes = dataclasses.field(default=b"", repr=False)

    @property
    def public(self) -> bool:
        """Whether these are still the records of a public catalogue, which a report may show."""
        return bool(self.public_digest) and self.public_digest == self._digest()

    def published(self) -> "Records":
        return dataclasses.replace(self, public_digest=self._digest())

    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.classes).encode())
        for values in (self.x, self.y):
            digest.update(np.ascontiguousarray(values).data)
        return digest.digest()

    def select(self, classes: Sequence[object] | None, size: int | None) -> "Records":
        """The first `size` records of these classes, which are numbered in the order given."""
        chosen = find_classes(self.classes, classes)
        rows = np.flatnonzero(np.isin(self.y, chosen))
        require_enough(size, len(rows))
        if not classes and size is None:
            return self
        rows = rows[:size]
        renumber = np.zeros(len(self.classes), np.int32)
        renumber[chosen] = np.arange(len(chosen))
        names = tuple(self.classes[index] for index in chosen)
        x = self.x if len(rows) == len(self.x) else self.x[rows]
        return dataclasses.replace(self, x=x, y=renumber[self.y[rows]], classes=names)


def require_enough(size: int | None, available: int) -> None:
    if size is not None:
        require_count("train_size", size, least=2)
        if size > available:
            raise SettingError(f"train_size is {size:,}, but there are only {available:,} records.")


def require_room(records: int, features: int) -> None:
    if records * features > MAX_VALUES:
        raise SettingError(
            f"{records:,} records of {features:,} features are past the limit of {MAX_VALUES:,} "
            "values. Audit a part of the data."
        )


def did_you_mean(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=3, cutoff=0.75)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def find_classes(names: Sequence[object], wanted: Sequence[object] | None) -> list[int]:
    """Classes by name or, where no name is a number, by position."""
    if not wanted:
        return list(range(len(names)))
    known = {str(name): index for index, name in enumerate(names)}
    if not any(name.isdigit() for name in known):
        known |= {str(index): index for index in range(len(names))}
    for name in wanted:
        if str(name).strip() not in known:
            listed = ", ".join(map(str, names[:12])) + (", …" if len(names) > 12 else "")
            raise SettingError(f"Unknown class {str(name)!r}. The classes are: {listed}.")
    chosen = [known[str(name).strip()] for name in wanted]
    if len(set(chosen)) != len(chosen) or len(chosen) < 2:
        raise SettingError("classes must name at least two classes, each once.")
    return chosen


def as_records(x: Any, y: Any, name: str | None = None) -> Records:
    """Checks arrays. Labels may be strings, one-hot rows, or integers with gaps."""
    if y is None:
        raise SettingError("Labels are needed: pass y, or a tf.data set of (x, y) pairs.")
    for which, values in (("x", x), ("y", y)):
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise SettingError(f"{which}{np.argwhere(values.mask)[0].tolist()} is masked.")
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) > 1:
        require_room(shape[0], int(np.prod(shape[1:])))
    try:
        inputs = np.asarray(x)
        if (
            inputs.dtype.kind in "cmM"
        ):  # A cast would drop imaginary parts, and count NaT as a date.
            raise TypeError(f"it holds {inputs.dtype}")
        with np.errstate(over="ignore"):
            inputs = np.asarray(inputs, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise SettingError(f"x must be one array of numbers: {error}") from None
    if inputs.ndim < 2 or not inputs.size:
        raise SettingError(f"x must hold one row for each record, not shape {inputs.shape}.")
    require_finite(inputs, "x")
    classes, labels = encode(y)
    if len(labels) != len(inputs):
        raise SettingError(f"x has {len(inputs):,} records, but y has {len(labels):,} labels.")
    require_two_classes(classes)
    return Records(inputs, labels.astype(np.int32), classes, name=name)


def require_finite(inputs: np.ndarray, name: str) -> None:
    if not np.isfinite([inputs.min(), inputs.max()]).all():
        place = np.argwhere(~np.isfinite(inputs))[0]
        raise SettingError(
            f"{name}{place.tolist()} is {inputs[tuple(place)]}, not a finite float32."
        )


def require_two_classes(classes: Sequence[object]) -> None:
    if len(classes) < 2:
        raise SettingError(f"All labels are {classes[0]!r}. An audit needs at least two classes.")
