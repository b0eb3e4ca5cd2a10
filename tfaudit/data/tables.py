"""Delimited text as people save it. Whatever is ambiguous is refused, by line and column."""

import array
import collections
import itertools
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tfaudit.data import labels
from tfaudit.data.cells import DecimalMarks, is_numeral, number, tidy, whole_numbers
from tfaudit.data.delimited import Row, find_header, folded, read_rows
from tfaudit.data.records import did_you_mean, require_room
from tfaudit.errors import SettingError

_CHUNK_CELLS = 2**16  # As text, a cell takes some 60 bytes. Only this many are held at once.
_NO_NAME = re.compile(r"(unnamed: 0(\.\d+)*)?")  # pandas names a saved index when it reads it.
_NEVER_A_CELL = ("label", "labels", "class", "target", "poisoned")


class Body(NamedTuple):
    """The records of a table. Record i has the label `classes[codes[i]]`."""

    values: np.ndarray
    classes: tuple[int | str, ...]
    codes: np.ndarray
    lines: Sequence[int]


class Table:
    """A file with a header. `key` is the column of labels, by whose name the header was found."""

    def __init__(self, path: pathlib.Path, key_names: Sequence[str], hint: str) -> None:
        self._path, self.file, self._hint = path, path.name, hint
        self._delimiter, (self._header_line, names) = find_header(path, key_names, hint)
        self.header = [name.strip() for name in names]
        self.key = self.column(*key_names)

    def column(self, *names: str) -> int:
        """The one column that has one of these names, in any letter case."""
        wanted = set(map(folded, names))
        found = [at for at, name in enumerate(self.header) if folded(name) in wanted]
        if len(found) > 1:
            both = " and ".join(repr(self.header[at]) for at in found)
            hint = f" {self._hint}" if len(names) > 1 else ""
            raise SettingError(
                f"{self.file} has the columns {both}, and only one can be meant.{hint}"
            )
        if not found:
            raise SettingError(
                f"{self.file} has no column {names[0]!r}.{did_you_mean(names[0], self.header)}"
            )
        return found[0]

    def place(self, line: int, column: int) -> str:
        return f"{self.file}, line {line}, column {self.header[column][:40]!r}"

    def features(self, ignored: Sequence[str]) -> list[int]:
        """All columns but the key, the ignored ones, and those that only number the rows."""
        left_out = {self.key, *map(self.column, ignored)}
        left_out.update(self._without_data(left_out))
        columns = [at for at in range(len(self.header)) if at not in left_out]
        if not columns:
            raise SettingError(f"{self.file} has no column besides {self.header[self.key]!r}.")
        return columns

    def read(self, columns: list[int], dtype: type[np.floating], finite: bool = True) -> Body:
        """These columns as numbers, and the labels. Every row is read, or the file refused."""
        self._require_header(columns)
        marks = DecimalMarks(self._delimiter)
        values, codes, lines = bytearray(), array.array("i"), array.array("i")
        spellings: dict[str, int] = {}
        rows, called_totals = self._records(), set[int]()
        notes = sorted(set(range(len(self.header))) - {self.key, *columns})
        while chunk := list(itertools.islice(rows, _CHUNK_CELLS // len(self.header) + 1)):
            require_room(len(lines) + len(chunk), len(columns))
            values += self._numbers(chunk, columns, marks, finite).astype(dtype).tobytes()
            codes.extend(spellings.setdefault(r.cells[self.key], len(spellings)) for r in chunk)
            called_totals.update(
                at
                for at, row in enumerate(chunk, len(lines))
                for column in notes
                if "total" in (cell := row.cells[column]).lower() and _names_a_summary(cell)
            )
            lines.extend(row.line for row in chunk)
            last = chunk[-1]
        if not lines:
            raise SettingError(f"{self.file} has no rows under its header.")
        marks.require_proof()
        body = Body(
            np.frombuffer(values, dtype).reshape(len(lines), -1),
            *self._classes(list(spellings), np.asarray(codes), lines),
            lines,
        )
        if any(map(_names_a_summary, last.cells)):  # Elsewhere, Average is likely a rating.
            called_totals.add(len(lines) - 1)
        self._require_no_totals(body, called_totals)
        return body

    def _rows(self) -> Iterator[Row]:
        return read_rows(self._path, self._delimiter, max(len(self.header), 2))

    def _records(self) -> Iterator[Row]:
        width = len(self.header)
        for row in self._rows():
            if row.line > self._header_line:
                if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
                    raise SettingError(
                        f"{self.file}, line {row.line} has {len(row.cells)} cells, "
                        f"but the header has {width}."
                    )
                yield row

    def _without_data(self, left_out: set[int]) -> list[int]:
        """Columns without a name that are empty, or that number the rows as pandas and R do."""
        unnamed = [at for at, name in enumerate(self.header) if _NO_NAME.fullmatch(folded(name))]
        seen = {at: array.array("q") for at in unnamed if at not in left_out}
        for row in self._records() if seen else ():
            for at in list(seen):
                cell = row.cells[at].strip()
                if not cell or (cell.isdecimal() and len(cell) < 19):
                    seen[at].append(int(cell or -1))
                else:
                    del seen[at]
        return [at for at, found in seen.items() if self._is_no_data(at, np.asarray(found))]

    def _is_no_data(self, column: int, numbers: np.ndarray) -> bool:
        """`numbers` are those of an unnamed column, with -1 for an empty cell."""
        if (numbers < 0).all() or (numbers.min() >= 0 and (np.diff(numbers) == 1).all()):
            return True
        if numbers.min() < 0 or (not self.header[column] and any(self.header[:column])):
            return False
        if len(np.unique(numbers)) < len(numbers):  # As after pandas.concat.
            raise SettingError(
                f"In {self.file}, column {column + 1} has no name, and could be row numbers or a "
                "feature. Remove it, or give it a name."
            )
        return True

    def _require_header(self, columns: list[int]) -> None:
        """Titles may stand above the header. A record may not, and may not stand in for it."""

        def is_record(cells: list[str]) -> bool:
            if len(cells) < len(self.header) or not cells[self.key].strip():
                return False
            read = [cells[at] for at in columns if not labels.is_missing(cells[at])]
            return bool(read) and all(map(is_numeral, read))

        key = folded(self.header[self.key])
        if key not in _NEVER_A_CELL and is_record(self.header):
            # Columns may be named by position, by year or by wavelength. Those run one way.
            steps = np.diff([number(self.header[at]) or 0 for at in columns])
            if not (len(steps) and (all(steps > 0) or all(steps < 0))):
                self._refuse_header()
        above: list[str] = []
        for row in itertools.takewhile(lambda row: row.line < self._header_line, self._rows()):
            other_table = key in map(folded, above) and len(above) == len(row.cells) > 1
            above = row.cells
            if is_record(above) or (other_table and 2 * sum(map(is_numeral, above)) >= len(above)):
                raise SettingError(
                    f"{self.file}, line {row.line} holds a record above the row that names "
                    f"{self.header[self.key]!r}. Put a header on top. {self._hint}"
                )

    def _refuse_header(self) -> NoReturn:
        raise SettingError(
            f"{self.file} seems to have no header: line {self._header_line}, in which "
            f"{self.header[self.key]!r} stands, looks like a record. Put a header on top, in "
            "which the column of labels is called label."
        )

    def _numbers(
        self, chunk: list[Row], columns: list[int], marks: DecimalMarks, finite: bool
    ) -> np.ndarray:
        cells = [row.cells[at] for row in chunk for at in columns]

        def place(index: int) -> str:
            return self.place(chunk[index // len(columns)].line, columns[index % len(columns)])

        marks.observe(cells, place)
        try:
            values = np.fromiter(map(number if "_" in "".join(cells) else float, cells), float)
        except ValueError:
            values = np.array(list(map(number, cells)), float)
        for index in np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max)).tolist():
            cell = cells[index].strip()
            if finite or number(cell) is None:
                problem = f"holds {cell[:40]!r}, which is not a finite number."
                problem = "is missing." if labels.is_missing(cell) and "#" not in cell else problem
                if finite and not any(map(is_numeral, cells[index % len(columns) :: len(columns)])):
                    problem += (
                        " If the column is no number, encode it or name it in ignore_columns."
                    )
                raise SettingError(f"{place(index)} {problem}")
        return values

    def _classes(
        self, spellings: list[str], codes: np.ndarray, lines: Sequence[int]
    ) -> tuple[tuple[int | str, ...], np.ndarray]:
        """Whole numbers if all labels are, and else text."""
        names = list(map(tidy, spellings))

        def place(index: int) -> str:
            return self.place(lines[int(np.argmax(codes == index))], self.key)

        for index, spelling in enumerate(spellings):
            if spelling.strip().count("\n") and self._delimiter in spelling:
                raise SettingError(f"{place(index)} spans several lines. Is a quote left open?")
        found: Sequence[int | str] | None = whole_numbers(names, place, self._delimiter)
        counts: collections.Counter[str] = collections.Counter()
        for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
            counts[name] += count
        by_position = self.header == list(map(str, range(max(len(self.header), 3))))
        if (own := tidy(self.header[self.key])) in counts and not by_position:
            if any(map(is_numeral, self.header)):
                self._refuse_header()
            raise SettingError(f"{place(names.index(own))} repeats the header.")
        if found is None:
            labels.require_classes(counts, lambda name: place(names.index(name)))
            found = names
        classes, renumber = np.unique(np.array(found, object), return_inverse=True)
        return tuple(classes.tolist()), renumber.astype(np.int32)[codes]

    def _require_no_totals(self, body: Body, called_totals: set[int]) -> None:
        """A row may say that it is a total, or show it by its numbers, or by a label of its own."""
        values, sizes = body.values, np.bincount(body.codes)
        with np.errstate(all="ignore"):
            sums = values.sum(0, float)
            largest = int(values[:, sums.argmax()].argmax())
            for at in sorted({largest, len(values) - 1, *called_totals}):
                said, alone = at in called_totals, sizes[body.codes[at]] == 1
                shown = len(values) > 4 and (
                    _holds_sums(values, sums, at)
                    or (said and np.allclose(sums / len(values), values[at], rtol=1e-2))
                )
                if (said and shown) or (alone and (said or shown)):
                    raise SettingError(
                        f"{self.file}, line {body.lines[at]} looks like a row of totals. Remove it."
                    )


def _names_a_summary(cell: str) -> bool:
    return bool(labels.TOTAL.fullmatch(cell.strip(" :")))


def _holds_sums(values: np.ndarray, sums: np.ndarray, at: int) -> bool:
    if not np.allclose(sums - values[at], values[at], rtol=1e-3):
        return False
    return bool(np.any(values[at] > 1.5 * np.abs(np.delete(values, at, 0)).max(0)))
