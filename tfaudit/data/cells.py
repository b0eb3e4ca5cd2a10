"""What the text in a table's cells means."""

import re
import unicodedata
from collections.abc import Callable
from typing import NoReturn

from tfaudit.data.labels import exact_number
from tfaudit.errors import SettingError

# 1,234: a thousand and more, or one and a bit?
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def number(cell: str) -> float | None:
    """With a point or a comma as its decimal mark."""
    try:
        plain = cell.replace("\N{MINUS SIGN}", "-").replace(",", ".")
        return None if "_" in cell else float(plain)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.strip().lower())


def is_numeral(cell: str) -> bool:
    """Whether it is a number under some reading of its commas and points."""
    return number(cell.replace(",", "").replace(".", "")) is not None


class DecimalMarks:
    """One file has one decimal mark, and where it could group thousands some cell must prove it."""

    def __init__(self, delimiter: str) -> None:
        self._first: dict[str, str] = {}
        self._proven = set() if delimiter == ";" else {"."}

    def observe(self, cells: list[str], place: Callable[[int], str]) -> None:
        everything = "".join(cells)
        for mark in ".,":
            for index, cell in enumerate(cells if mark in everything else ()):
                if mark in self._first and mark in self._proven:
                    break
                if mark in cell and is_numeral(cell):
                    self._first.setdefault(mark, f"{place(index)} holds {cell.strip()[:40]!r}")
                    if not _GROUPED.fullmatch(cell.strip()):
                        self._proven.add(mark)
        if len(self._first) > 1:
            self._refuse(" and ".join(self._first.values()))

    def require_proof(self) -> None:
        for mark in self._first.keys() - self._proven:
            self._refuse(self._first[mark])

    def _refuse(self, found: str) -> NoReturn:
        raise SettingError(
            f"{found}, which is ambiguous. Use one decimal mark throughout, and no thousands "
            "separators."
        )


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def whole_numbers(
    names: list[str], place: Callable[[int], str], delimiter: str
) -> list[int] | None:
    """The labels as integers, or None if some are text."""
    plain = [name.replace("\N{MINUS SIGN}", "-").replace(",", ".").lower() for name in names]
    parsed = [exact_number({"true": "1", "false": "0"}.get(name, name)) for name in plain]
    values = [value for value in parsed if value is not None]
    if len(values) < len(names):
        return None
    marks, codes = DecimalMarks(delimiter), dict[object, str]()
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if value != value.to_integral_value():
            reason = "but labels must be classes."
        elif value.adjusted() >= max(len(value.as_tuple().digits), 11):
            reason = "whose last digits were lost when it was saved. Save the column as text."
        elif name.isdigit() and (other := codes.setdefault(value, name)) != name:
            reason = f"and elsewhere stands {other}. Is it a class of its own?"
        else:
            continue
        raise SettingError(f"{place(index)} is {name[:40]}, {reason}")
    marks.observe(names, place)
    marks.require_proof()
    return list(map(int, values))
