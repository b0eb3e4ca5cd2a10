"""Labels as classes. Gaps, totals, slips of the pen and lost digits must not become classes."""

import collections
import decimal
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfaudit.errors import SettingError

Place = Callable[[str], str]
"""Says where a label first stands."""

TOTAL = re.compile(
    r"\b(sub-?|grand )?totals?\b|^(sum|summe|gesamt|mean|average)\W*$", re.IGNORECASE
)
_MISSING = re.compile(
    # Python writes None; "none" is a fair class. The names after # are spreadsheets' errors.
    r"[-–—?.]*|n\.?/?a\.?|-?nan|nat|null|nil|\\N|<na>|\(blank\)|missing|undefined|(?-i:None)"
    r"|#(n/a|name\?|error|[a-z/]+0?!|#+)|err:\d+",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?", re.IGNORECASE)
_MARKUP = re.compile(r"\s|\x1b\[[\d;]*m|</?[a-z]+ ?/?>|\*\*(?=\w)|(?<=\w\w)\*\*$")
_LONGEST_NAME = 200


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text.strip()))


def exact_number(text: str) -> decimal.Decimal | None:
    """With all its digits: as floats, two codes of 18 digits can be equal."""
    return decimal.Decimal(text) if _NUMBER.fullmatch(text) else None


def require_classes(counts: Mapping[str, int], place: Place) -> None:
    """Refuses text labels that are likely something other than a class."""

    def refuse(name: str, reason: str) -> None:
        raise SettingError(f"{place(name)} is {name[:40]!r}, {reason}")

    numbers = {name: exact_number(name.strip()) for name in counts}
    numeric = sum(counts[name] for name in counts if numbers[name] is not None)
    total, spellings = sum(counts.values()), dict[object, str]()
    for name, count in counts.items():
        if is_missing(name):
            remedy = f" ({name!r}). If that is a class, rename it" if name.strip() else ""
            raise SettingError(f"{place(name)} is missing{remedy}.")
        if len(name) > _LONGEST_NAME:
            refuse(name, f"and {len(name):,} characters long. Is a quote left open?")
        if TOTAL.search(name) and (count == 1 or name.lower().startswith("sub")):
            refuse(name, "which looks like a row of totals. Remove it, or rename the class.")
        if numbers[name] is None and 2 * numeric >= total and (count == 1 or _is_word(name)):
            refuse(name, "but most labels are numbers. If it is a class, give it a number too.")
        if numbers[name] is not None and 2 * numeric < total and count == 1:
            refuse(name, "but most labels are text. If it is a class, give it a name too.")
        other = spellings.setdefault(_bare(name) if numbers[name] is None else numbers[name], name)
        if other != name:
            refuse(name, f"and elsewhere stands {other!r}. Is it a class of its own?")
    if total >= 20 and len(counts) > 0.9 * total:  # A report lists the classes.
        raise SettingError(
            f"{place(next(iter(counts)))}: {total:,} records have {len(counts):,} different "
            "labels. Those are ids or free text, but labels must be classes."
        )


def _bare(name: str) -> str:
    """Without what may differ between two spellings of one class."""
    plain = unicodedata.normalize("NFC", _MARKUP.sub("", name.casefold()))
    return "".join(filter(str.isprintable, plain)).strip("\"'“”‘’").rstrip(".,;")


def _is_word(name: str) -> bool:
    """Unlike 3+, 4b or X, which stand among numbered classes."""
    return len(name) > 1 and not any(map(str.isdigit, name))


def encode(y: Any) -> tuple[tuple[Any, ...], np.ndarray]:
    """The classes in order, and each record's index among them."""
    # NumPy would round a list's long integers to floats, or spell its NaN as text.
    labels = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "biufO":
        return tuple(range(labels.shape[1])), _from_one_hot(labels)
    if labels.ndim != 1:
        raise SettingError(f"y must hold one label for each record, not shape {labels.shape}.")
    if labels.dtype.kind in "OSUT":
        labels = _of_one_kind(labels.tolist())
    elif labels.dtype.kind in "bf":
        labels = _whole(labels)
    elif labels.dtype.kind not in "iu":
        raise SettingError(f"y holds {labels.dtype}, but labels must be whole numbers or text.")
    classes, encoded = np.unique(labels, return_inverse=True)
    return tuple(classes.tolist()), encoded


def _from_one_hot(rows: np.ndarray) -> np.ndarray:
    try:
        ones, zeros = rows == 1, rows == 0
    except (TypeError, ValueError):
        raise SettingError("y has rows, but some of their cells are no numbers.") from None
    one_hot = (ones | zeros).all(1) & (ones.sum(1) == 1)
    if not one_hot.all():
        raise SettingError(f"y has rows, but row {np.argmin(one_hot)} is not one-hot.")
    return ones.argmax(1)


def _whole(labels: np.ndarray, first: int = 0) -> np.ndarray:
    if labels.dtype.kind == "f":
        for row in np.flatnonzero(~np.isfinite(labels) | (np.floor(labels) != labels))[:1]:
            raise SettingError(f"y[{first + row}] is {labels[row]}, but labels must be classes.")
        exact = 2.0 ** min(np.finfo(labels.dtype).nmant + 1, 63)
        for row in np.flatnonzero(np.abs(labels) >= exact)[:1]:
            raise SettingError(
                f"y[{first + row}] is {labels[row]}, a {labels.dtype} too large to keep "
                "neighbouring labels apart. Pass integers or text."
            )
    return labels.astype(np.int64)


def _of_one_kind(values: list[Any]) -> np.ndarray:
    """Python's integers if all are numbers, and else text."""
    labels: list[int | str] = []
    for row, value in enumerate(values):
        if isinstance(value, bytes):
            try:
                labels.append(value.decode())
            except UnicodeDecodeError:
                raise SettingError(f"y[{row}] is not UTF-8 text.") from None
        elif isinstance(value, str):
            labels.append(str(value))
        elif isinstance(value, int | np.integer):
            labels.append(int(value))
        elif is_missing(str(value)):
            raise SettingError(f"y[{row}] is missing.")
        elif (scalar := np.asarray(value)).ndim == 0 and scalar.dtype.kind in "biuf":
            labels.append(int(_whole(scalar[None], row)[0]))
        else:
            raise SettingError(
                f"y[{row}] is a {type(value).__name__}, but labels must be whole numbers or text."
            )
    if all(isinstance(label, int) for label in labels):
        return np.array(labels, object)
    names = list(map(str, labels))
    require_classes(collections.Counter(names), lambda name: f"y[{names.index(name)}]")
    return np.array(names)
