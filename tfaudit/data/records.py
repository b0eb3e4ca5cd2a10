"""Labelled records as checked arrays."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfaudit.errors import SettingError, require_count

MAX_VALUES = 500_000_000  # 2 GB of float32. An audit holds a few copies.


@dataclasses.dataclass(frozen=True)
class Records:
    """Inputs in float32, labels from 0, and each label's name."""

    x: np.ndarray
    y: np.ndarray
    classes: tuple[Any, ...]
    public: bool = False  # From a public catalogue, so a report may show a record.
    name: str | None = None

    def select(self, classes: Sequence[Any] | None, size: int | None) -> "Records":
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


def find_classes(names: Sequence[Any], wanted: Sequence[Any] | None) -> list[int]:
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
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) > 1:
        require_room(shape[0], int(np.prod(shape[1:])))
    try:
        inputs = np.asarray(x, np.float32)
    except (TypeError, ValueError) as error:
        raise SettingError(f"x must be one array of numbers: {error}") from None
    if inputs.ndim < 2 or not inputs.size:
        raise SettingError(f"x must hold one row for each record, not shape {inputs.shape}.")
    if not np.isfinite([inputs.min(), inputs.max()]).all():
        place = np.argwhere(~np.isfinite(inputs))[0]
        raise SettingError(f"x{place.tolist()} is {inputs[tuple(place)]}, not a finite float32.")
    classes, labels = _encode(np.asarray(y))
    if len(labels) != len(inputs):
        raise SettingError(f"x has {len(inputs):,} records, but y has {len(labels):,} labels.")
    if len(classes) < 2:
        raise SettingError(f"All labels are {classes[0]!r}. An audit needs at least two classes.")
    return Records(inputs, labels.astype(np.int32), classes, name=name)


def _encode(labels: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        one_hot = np.isin(labels, (0, 1)).all(1) & (labels.sum(1) == 1)
        if not one_hot.all():
            raise SettingError(f"y has rows, but row {np.argmin(one_hot)} is not one-hot.")
        return tuple(range(labels.shape[1])), labels.argmax(1)
    if labels.ndim != 1:
        raise SettingError(f"y must hold one label for each record, not shape {labels.shape}.")
    if labels.dtype.kind in "OS":
        missing = [label is None or label != label for label in labels]
        if any(missing):
            raise SettingError(f"y[{missing.index(True)}] is missing.")
        labels = np.array([v.decode() if isinstance(v, bytes) else v for v in labels.tolist()])
    if labels.dtype.kind in "bf":
        whole = np.isfinite(labels) & (np.floor(labels * 1.0) == labels)
        if not whole.all():
            row = np.argmin(whole)
            raise SettingError(f"y[{row}] is {labels[row]}, but labels must be classes.")
        labels = labels.astype(np.int64)
    classes, encoded = np.unique(labels, return_inverse=True)
    return tuple(classes.tolist()), encoded
