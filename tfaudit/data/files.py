"""Records and scores from .npz, .csv and .tsv files."""

import contextlib
import dataclasses
import math
import os
import pathlib
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np

from tfaudit.data.delimited import MAX_TEXT_BYTES, folded
from tfaudit.data.records import Records, as_records, require_room, require_two_classes
from tfaudit.data.tables import Table
from tfaudit.errors import SettingError

_LABEL_NAMES = ("label", "labels", "y", "class", "target")
_LABEL_HINT = "Name the labels with label_column."
_OUTCOME_NAMES = (
    *("survived", "survival", "died", "dead", "death", "deceased", "mortality", "outcome"),
    *("diagnosis", "result", "response", "churn", "churned", "default", "fraud", "spam"),
)
_FEW_CLASSES = 10
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_records(path: pathlib.Path, label_column: str | None, ignored: Sequence[str]) -> Records:
    if _is_archive(path):
        x = _read_array(path, _find_array(path, ["x"], ["x_train"]))
        choices = [[label_column]] if label_column else [list(_LABEL_NAMES), ["y_train"]]
        label = _find_array(path, *choices)
        if x.dtype == np.uint8 and x.ndim > 2:  # Images, scaled like those of TFDS.
            x = x / np.float32(255)
        records = as_records(x, _read_array(path, label), path.name)
        return dataclasses.replace(records, label_column=label.removesuffix(".npy"))
    skipped = set(map(folded, ignored))
    names = [name for name in _LABEL_NAMES if name not in skipped] or _LABEL_NAMES
    table = Table(path, [label_column] if label_column else names, _LABEL_HINT)
    columns = table.features(ignored)
    x, classes, y, _ = table.read(columns, np.float32)
    if not label_column:
        _require_no_rival(table, columns, x)
    require_two_classes(classes)
    return Records(x, y, classes, name=path.name, label_column=table.header[table.key])


def _require_no_rival(table: Table, columns: list[int], x: np.ndarray) -> None:
    """A feature, too, may be called class, y or target. Labels are seldom in the middle."""
    key, ends = table.header[table.key], (0, len(table.header) - 1)
    if folded(key) in ("label", "labels"):
        return
    in_the_middle = columns[0] < table.key < columns[-1]
    for at, column in enumerate(columns):
        name = table.header[column]
        if folded(name).removeprefix("is_") in _OUTCOME_NAMES or (in_the_middle and column in ends):
            values = np.unique(x[:, at])
            if 1 < len(values) <= min(_FEW_CLASSES, len(x) - 1) and np.all(values % 1 == 0):
                raise SettingError(
                    f"In {table.file}, the labels could be {key!r} or {name!r}. {_LABEL_HINT}"
                )


def read_scores(file: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """The scores with the poison, and those without."""
    path = pathlib.Path(file).expanduser()
    if _is_archive(path):
        with_, without = (_find_array(path, [name]) for name in ("scores_with", "scores_without"))
        return _read_array(path, with_), _read_array(path, without)
    table = Table(path, ["poisoned"], "It holds 1 for a model trained with the poison, else 0.")
    values, classes, codes, lines = table.read([table.column("score")], np.float64, finite=False)
    sides = [_TRUTH.get(str(label).lower()) for label in classes]
    if None in sides:
        line = lines[int(np.argmax(codes == sides.index(None)))]
        raise SettingError(f"{table.place(line, table.key)} must be 1 or 0.")
    poisoned = np.array(sides, bool)[codes]
    return values[poisoned, 0], values[~poisoned, 0]


def _is_archive(path: pathlib.Path) -> bool:
    suffix = path.suffix.lower()
    if not os.path.isfile(path):
        raise SettingError(f"There is no file {path}.")
    if suffix not in (".npz", ".csv", ".tsv"):
        raise SettingError(f"{path.name} must be a .npz, .csv or .tsv file.")
    if suffix != ".npz" and path.stat().st_size > MAX_TEXT_BYTES:
        raise SettingError(
            f"{path.name} is past the limit of {MAX_TEXT_BYTES:,} bytes. Save it as .npz."
        )
    return suffix == ".npz"


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except SettingError:
        raise
    except Exception as error:  # Each decompressor, and NumPy's parser, has errors of its own.
        raise SettingError(
            f"Cannot read {path.name} as plain NumPy arrays. Is it damaged? {error}"
        ) from None


def _find_array(path: pathlib.Path, *choices: Sequence[str]) -> str:
    """The one member that has a name of the first list, or failing that of the next."""
    with _opened(path) as archive:
        members = {member: member.removesuffix(".npy") for member in archive.namelist()}
    for names in choices:
        found = [member for member, name in members.items() if folded(name) in map(folded, names)]
        if len(found) == 1:
            return found[0]
        if found:
            both = " and ".join(repr(members[member]) for member in found)
            hint = f" {_LABEL_HINT}" if len(names) > 1 else ""
            raise SettingError(
                f"{path.name} has the arrays {both}, and only one can be meant.{hint}"
            )
    raise SettingError(
        f"{path.name} has no array {choices[0][0]!r}. It has: {', '.join(members.values())}."
    )


def _read_array(path: pathlib.Path, member: str) -> np.ndarray:
    with _opened(path) as archive, archive.open(member) as stream:
        version = min(np.lib.format.read_magic(stream)[0], 2)
        shape = getattr(np.lib.format, f"read_array_header_{version}_0")(stream)[0]
        require_room(math.prod(shape[:1]), math.prod(shape[1:]))  # Before memory is taken.
        stream.seek(0)
        values = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # The checksum is compared only at the end.
            raise ValueError(f"{member} is longer than its header says.")
        return values
