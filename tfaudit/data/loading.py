"""One door to all data: a name, a file, arrays or a tf.data set."""

import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfaudit.data import catalogue
from tfaudit.data.records import Records, as_records
from tfaudit.errors import SettingError


def load_data(
    dataset: str | os.PathLike[str] = "digits",
    *,
    classes: Sequence[object] | None = None,
    train_size: int | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    data_dir: str | None = None,
) -> Records:
    """Loads "digits", a TFDS classification set, or a .npz, .csv or .tsv file.

    Returns `.x`, `.y` and `.classes`; label i is `classes[i]`. A TFDS set gives its first 6,000
    records unless `train_size` says otherwise, and a file gives all. `ignore_columns` names the
    columns of a .csv or .tsv file that are no features, such as an id.
    """
    name = os.fspath(dataset)
    classes, ignored = _names(classes), _names(ignore_columns)
    label_column = None if label_column is None else str(label_column)  # pandas numbers columns.
    if ignored and not name.lower().endswith((".csv", ".tsv")):
        raise SettingError(f"ignore_columns is for .csv and .tsv files, not for {name!r}.")
    if _is_file(name):
        from tfaudit.data import files

        records = files.read_records(pathlib.Path(name).expanduser(), label_column, ignored)
        return records.select(classes, train_size)
    if label_column is not None:
        raise SettingError(f"label_column is for files, but {name!r} is a data set's name.")
    if name == "digits":
        return catalogue.load_digits(classes, train_size)
    return catalogue.load_tfds(name, data_dir, classes, train_size)


def _names(given: Any) -> list[str]:
    """From one name or number, or from any collection of them."""
    if isinstance(given, str) or not np.iterable(given):
        return [] if given is None else [str(given)]
    return list(map(str, given))


def _is_file(name: str) -> bool:
    path = pathlib.Path(name).expanduser()
    return path.suffix[1:2].isalpha() or path.is_file()


def needs_tensorflow(dataset: str) -> bool:
    return dataset != "digits" and not _is_file(dataset)


def to_records(x: Any, y: Any) -> Records:
    """From arrays, from a tf.data set of pairs, or from what `load_data` returned."""
    if isinstance(x, Records) and y is None:
        return x
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(x, tf.data.Dataset):
        from tfaudit.data.datasets import to_arrays

        parts = to_arrays(x)[0]
        if y is not None or not isinstance(parts, tuple) or len(parts) != 2:
            raise SettingError("A tf.data set must yield (x, y) pairs, and y must be None.")
        x, y = parts
    return as_records(x, y)
