"""Records and scores from .npz, .csv and .tsv files."""

import math
import os
import pathlib
import zipfile
from collections.abc import Sequence

import numpy as np

from tfaudit.data.records import Records, as_records, require_room
from tfaudit.data.tables import Table
from tfaudit.errors import SettingError

MAX_TEXT_BYTES = 500_000_000
_LABEL_NAMES = ("label", "labels", "y", "class", "target")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_records(path: pathlib.Path, label_column: str | None, ignored: Sequence[str]) -> Records:
    if _is_archive(path):
        x, y = _read_arrays(
            path, ("x", "x_train"), [label_column] if label_column else (*_LABEL_NAMES, "y_train")
        )
        if x.dtype == np.uint8 and x.ndim > 2:  # Images, scaled like those of TFDS.
            x = x / np.float32(255)
    else:
        table = Table.read(
            path, [label_column] if label_column else _LABEL_NAMES, "Name it with label_column."
        )
        x, y = table.features(ignored), table.labels(table.key)
    return as_records(x, y, path.name)


def read_scores(file: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """The scores with the poison, and those without."""
    path = pathlib.Path(file).expanduser()
    if _is_archive(path):
        with_, without = _read_arrays(path, ["scores_with"], ["scores_without"])
        return with_, without
    table = Table.read(
        path, ["poisoned"], "It holds 1 for a model trained with the poison, else 0."
    )
    scores = table.numbers([table.column("score")], finite=False)[:, 0]
    sides = [_TRUTH.get(str(label).lower()) for label in table.labels(table.key)]
    if None in sides:
        raise SettingError(f"{table.place(sides.index(None), table.key)} must be 1 or 0.")
    poisoned = np.array(sides, bool)
    return scores[poisoned], scores[~poisoned]


def _is_archive(path: pathlib.Path) -> bool:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise SettingError(f"There is no file {path}.")
    if suffix not in (".npz", ".csv", ".tsv"):
        raise SettingError(f"{path.name} must be a .npz, .csv or .tsv file.")
    if suffix != ".npz" and path.stat().st_size > MAX_TEXT_BYTES:
        raise SettingError(
            f"{path.name} is past the limit of {MAX_TEXT_BYTES:,} bytes. Save it as .npz."
        )
    return suffix == ".npz"


def _read_arrays(path: pathlib.Path, *wanted: Sequence[str]) -> list[np.ndarray]:
    """For each list of names, the first array that has one of them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            arrays = []
            for names in wanted:
                found = [members[name.lower()] for name in names if name.lower() in members]
                if not found:
                    raise SettingError(
                        f"{path.name} has no array {names[0]!r}. It has: {', '.join(members)}."
                    )
                with archive.open(found[0]) as stream:  # The size first, before memory is taken.
                    read_header = getattr(
                        np.lib.format,
                        f"read_array_header_{min(np.lib.format.read_magic(stream)[0], 2)}_0",
                    )
                    shape = read_header(stream)[0]
                    require_room(math.prod(shape[:1]), math.prod(shape[1:]))
                    stream.seek(0)
                    arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
            return arrays
    except SettingError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SettingError(f"Cannot read {path.name} as plain NumPy arrays: {error}") from None
