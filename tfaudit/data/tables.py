"""Delimited text as people save it. Whatever is ambiguous is refused, by line and column."""

import collections
import csv
import dataclasses
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from tfaudit.data.records import did_you_mean
from tfaudit.errors import SettingError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 50
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "?")
_ROW_NUMBER_NAMES = ("", "unnamed: 0")
# 1,234: a thousand and more, or one and a bit?
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def _name(text: str) -> str:
    return " ".join(text.split()).casefold()


def _rows(path: pathlib.Path, delimiter: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each row that is not blank, with its line number. Tuples spare the garbage collector."""
    with path.open(encoding="utf-8-sig") as lines:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        yield from ((reader.line_num, tuple(row)) for row in reader if any(map(str.strip, row)))


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells under a header. `key` is the column by whose name the header was found."""

    file: str
    delimiter: str
    header: list[str]
    key: int
    lines: list[int]
    cells: np.ndarray

    @classmethod
    def read(cls, path: pathlib.Path, key_names: Sequence[str], hint: str) -> "Table":
        try:
            delimiter, skipped, header = _find_header(path, key_names, hint)
            body = list(itertools.islice(_rows(path, delimiter), skipped + 1, None))
        except UnicodeDecodeError:
            raise SettingError(f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except (OSError, csv.Error) as error:
            raise SettingError(f"Cannot read {path.name}: {error}") from None
        if not body:
            raise SettingError(f"{path.name} has no rows under its header.")
        while not header[-1].strip():  # Spreadsheets pad rows with empty cells.
            header.pop()
        for line, row in body:
            if len(row) < len(header) or any(map(str.strip, row[len(header) :])):
                raise SettingError(
                    f"{path.name}, line {line} has {len(row)} cells, "
                    f"but the header has {len(header)}."
                )
        cells = np.array([row[: len(header)] for _, row in body], object)
        kept = [at for at, name in enumerate(header) if not _holds_no_data(name, cells[:, at])]
        table = cls(
            path.name,
            delimiter,
            [header[at].strip() for at in kept],
            0,
            [line for line, _ in body],
            cells[:, kept],
        )
        return dataclasses.replace(table, key=table.column(*key_names))

    def column(self, *names: str) -> int:
        """The one column that has one of these names, in any letter case."""
        found = [at for at, name in enumerate(self.header) if _name(name) in map(_name, names)]
        if len(found) > 1:
            both = " and ".join(repr(self.header[at]) for at in found)
            raise SettingError(f"{self.file} has the columns {both}, and only one can be meant.")
        if not found:
            raise SettingError(
                f"{self.file} has no column {names[0]!r}.{did_you_mean(names[0], self.header)}"
            )
        return found[0]

    def place(self, row: int, column: int) -> str:
        return f"{self.file}, line {self.lines[row]}, column {self.header[column]!r}"

    def features(self, ignored: Sequence[str]) -> np.ndarray:
        """All columns but the key and the ignored ones, as numbers."""
        left_out = {self.key, *map(self.column, ignored)}
        columns = [at for at in range(len(self.header)) if at not in left_out]
        remedy = " No cell of that column is a number: encode it, or name it in ignore_columns."
        for at in columns:
            if not any(map(_is_numeral, self.cells[:, at])):
                self._refuse(0, at, remedy)
        return self.numbers(columns)

    def numbers(self, columns: list[int], finite: bool = True) -> np.ndarray:
        if not columns:
            raise SettingError(f"{self.file} has no column besides {self.header[self.key]!r}.")
        cells = self.cells[:, columns]
        if self._has_decimal_commas(columns):
            cells = np.frompyfunc(lambda cell: cell.replace(",", "."), 1, 1)(cells)
        try:
            values = cells.astype(float)
        except ValueError:
            values = np.frompyfunc(_number, 1, 1)(cells)
            for row, at in np.argwhere(np.equal(values, None))[:1]:  # type: ignore[call-overload]
                self._refuse(row, columns[at])
            values = values.astype(float)
        if finite:
            for row, at in np.argwhere(~(np.abs(values) <= np.finfo(np.float32).max))[:1]:
                self._refuse(row, columns[at])
        return values

    def labels(self, column: int) -> np.ndarray:
        """Whole numbers if all are, and else text."""
        cells = self.cells[:, column]
        tidy = {cell: " ".join(unicodedata.normalize("NFKC", cell).split()) for cell in set(cells)}
        names = [tidy[cell] for cell in cells]
        numbers = {name: _number(name.replace(",", ".")) for name in dict.fromkeys(names)}
        for name in numbers:
            if name.lower() in _MISSING:
                self._refuse(names.index(name), column)
        if None not in numbers.values():
            for name, number in numbers.items():
                if not float(number or 0).is_integer():
                    place = self.place(names.index(name), column)
                    raise SettingError(f"{place} is {name}, but labels must be classes.")
            return np.array([numbers[name] for name in names]).astype(np.int64)
        spellings: dict[str, str] = {}
        for name in numbers:
            other = spellings.setdefault(name.casefold().rstrip("."), name)
            if name == self.header[column] or other != name:
                raise SettingError(
                    f"{self.place(names.index(name), column)} is {name!r}, and elsewhere stands "
                    f"{other!r}. Is it a class of its own?"
                )
        return np.array(names)

    def _refuse(self, row: int, column: int, remedy: str = "") -> None:
        cell = self.cells[row, column].strip()
        problem = f"holds {cell[:40]!r}, which is not a finite number"
        problem = "is missing" if cell.lower() in _MISSING else problem
        raise SettingError(f"{self.place(row, column)} {problem}.{remedy}")

    def _has_decimal_commas(self, columns: list[int]) -> bool:
        """Whether commas are decimal marks. One file has one mark, and some cell must prove it."""
        cells = self.cells[:, columns].ravel()
        everything = "".join(cells)
        if "," not in everything and (self.delimiter != ";" or "." not in everything):
            return False
        marked: dict[str, list[int]] = collections.defaultdict(list)
        for at, cell in enumerate(cells):
            for mark in ",.":
                if mark in cell and _is_numeral(cell):
                    marked[mark].append(at)
        if not marked:
            return False
        rarer = min(marked.values(), key=len)
        if len(marked) > 1 or all(_GROUPED.fullmatch(cells[at].strip()) for at in rarer):
            row, at = divmod(rarer[0], len(columns))
            raise SettingError(
                f"{self.place(row, columns[at])} holds {cells[rarer[0]]!r}, which is ambiguous. "
                "Use one decimal mark throughout, and no thousands separators."
            )
        return "," in marked


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.strip().lower())


def _is_numeral(cell: str) -> bool:
    """Whether it is a number under some reading of its commas and points."""
    return _number(cell.replace(",", "").replace(".", "")) is not None


def _holds_no_data(name: str, cells: np.ndarray) -> bool:
    """A column without a name that is empty, or that numbers the rows as pandas and R do."""
    if _name(name) not in _ROW_NUMBER_NAMES:
        return False
    values = [cell.strip() for cell in cells]
    return not any(values) or (all(map(str.isdigit, values)) and len(set(values)) == len(values))


def _find_header(
    path: pathlib.Path, key_names: Sequence[str], hint: str
) -> tuple[str, int, list[str]]:
    """The delimiter, and the widest of the first rows that names the key column."""
    file = path.name
    tops = [
        (delimiter, at, list(row))
        for delimiter in _DELIMITERS
        for at, (_, row) in enumerate(itertools.islice(_rows(path, delimiter), _HEADER_SEARCH))
    ]
    wanted = set(map(_name, key_names))

    def width(top: tuple[str, int, list[str]]) -> int:
        return sum(bool(cell.strip()) for cell in top[2])

    named = [top for top in tops if wanted & set(map(_name, top[2]))]
    if not named:
        columns = max(tops, key=width)[2] if tops else []
        shown = [*columns[:4], "…", *columns[-4:]] if len(columns) > 9 else columns
        listed = ", ".join(name.strip()[:30] for name in shown)
        suggestion = did_you_mean(key_names[0], columns)
        raise SettingError(
            f"{file} has no column {key_names[0]!r}; its columns are: {listed or 'none'}."
            f"{suggestion} {hint}"
        )
    delimiter, at, header = max(named, key=width)
    for other in tops:  # Titles may stand above the header, but records may not.
        numbers = sum(_number(cell.replace(",", ".")) is not None for cell in other[2])
        if (
            other[0] == delimiter
            and other[1] < at
            and numbers
            and numbers >= width((delimiter, at, header)) - 1 > 1
        ):
            raise SettingError(f"{file} has records above the row that names {key_names[0]!r}.")
    return delimiter, at, header
