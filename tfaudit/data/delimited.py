"""The rows of delimited text, one at a time, and which of them is the header."""

import csv
import itertools
import math
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfaudit.data.cells import is_numeral
from tfaudit.data.records import did_you_mean
from tfaudit.errors import SettingError

MAX_TEXT_BYTES = 500_000_000
_DELIMITERS = ",;\t|"
_HEADER_SEARCH = 50


class Row(NamedTuple):
    """The cells of one record, and where it stands in the file."""

    line: int
    cells: list[str]


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def read_rows(path: pathlib.Path, delimiter: str, width: float = math.inf) -> Iterator[Row]:
    """Each row that is not blank. Quotes may span lines, but not two lines of `width` cells."""
    start, full_lines = 1, 0

    def watched(lines: Iterable[str]) -> Iterator[str]:
        nonlocal full_lines
        for line in lines:
            full_lines += line.count(delimiter) + 1 >= width
            if full_lines > 1:
                raise SettingError(
                    f'{path.name}, line {start} opens a quote (") that would swallow the records '
                    "after it. Close it on that line, or remove it."
                )
            yield line

    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        with path.open(encoding="utf-8-sig") as lines:
            reader = csv.reader(watched(lines), delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Row(start, cells)
                start, full_lines = reader.line_num + 1, 0
    except UnicodeDecodeError:
        raise SettingError(f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (OSError, csv.Error) as error:
        raise SettingError(f"Cannot read {path.name}: {error}") from None
    finally:
        csv.field_size_limit(limit)  # It holds for the whole process.


def find_header(path: pathlib.Path, key_names: Sequence[str], hint: str) -> tuple[str, Row]:
    """The delimiter, and the widest of the first rows that has one of these names."""
    wanted = set(map(folded, key_names))

    def merit(top: tuple[str, Row]) -> tuple[bool, int, int]:
        cells = top[1].cells
        named = any(folded(cell) in wanted for cell in set(cells))
        filled = [at for at, cell in enumerate(cells) if cell.strip()]  # Some may have no name.
        words = sum(not is_numeral(cells[at]) for at in filled if named)
        return named, max(filled, default=0), words

    tops = (
        (delimiter, row)
        for delimiter in _DELIMITERS
        for row in itertools.islice(read_rows(path, delimiter), _HEADER_SEARCH)
    )
    best = delimiter, (line, names) = max(tops, key=merit, default=(",", Row(1, [])))
    while names and not names[-1].strip():  # Spreadsheets pad rows with empty cells.
        names.pop()
    if merit(best)[0]:
        return best
    for row in read_rows(path, delimiter, max(len(names), 2)):  # A stray quote can hide the name.
        if row.line >= line:
            break
    shown = [*names[:4], "…", *names[-4:]] if len(names) > 9 else names
    listed = ", ".join(name.strip()[:30] for name in shown)
    if 2 * sum(map(is_numeral, names)) >= max(len(names), 1):
        hint = f"If that is a record, add a header above it. {hint}"
    raise SettingError(
        f"{path.name} has no column {key_names[0]!r}; its columns are: {listed or 'none'}."
        f"{did_you_mean(key_names[0], names)} {hint}"
    )
