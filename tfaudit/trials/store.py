"""Finished trials, in one SQLite file: every write is atomic, and nothing is pickled."""

import contextlib
import json
import math
import pathlib
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfaudit.errors import SettingError, StorageError

FORMAT_VERSION = 1
FILE_NAME = "trials.sqlite"

_SCHEMA = f"""
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (arm TEXT, trial INTEGER, numbers BLOB NOT NULL, PRIMARY KEY (arm, trial));
PRAGMA user_version = {FORMAT_VERSION};
"""


class Store:
    """The numbers read from each trial, and named notes in JSON. With no folder, in memory.

    The file stays locked while the store is open, and the system frees the lock if we are killed.
    """

    def __init__(self, folder: pathlib.Path | None, identity: dict[str, Any]) -> None:
        self._folder = folder
        with self._explained():
            if folder is not None:
                _require_own_folder(folder)
            self._db = sqlite3.connect(folder / FILE_NAME if folder else ":memory:", timeout=0)
        try:
            self._open()
            self._require_same(json.loads(json.dumps(identity)))
        except BaseException:
            self._db.close()
            raise

    def _open(self) -> None:
        with self._explained():
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version == 0:
                self._db.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        if version > FORMAT_VERSION:
            raise StorageError(f"{self._folder} has format {version}. Upgrade tfaudit to open it.")

    def _require_same(self, identity: dict[str, Any]) -> None:
        stored = self.note("identity")
        if stored is None or not self.trial_count():  # A run that failed at once binds nobody.
            with self._explained(), self._db:
                self._db.execute("DELETE FROM notes")
            self.set_note("identity", identity)
        elif stored != identity:
            differences = "; ".join(
                f"{key} was {stored.get(key)!r} and is now {identity.get(key)!r}"
                for key in {**stored, **identity}
                if stored.get(key) != identity.get(key)
            )
            raise SettingError(
                f"{self._folder} holds another audit: {differences}. Choose another output_dir."
            )

    def require_same_arm(self, arm: str, checksum: float) -> None:
        """A poison is computed anew on each run. Rounding may differ; anything more may not."""
        stored = self.note(f"arm {arm}")
        if stored is None:
            self.set_note(f"arm {arm}", checksum)
        elif not math.isclose(stored, checksum, rel_tol=1e-3, abs_tol=1e-3):
            raise SettingError(
                f"{self._folder} holds trials of another poison or start than this run computes, "
                "perhaps from other library versions. Choose another output_dir."
            )

    def note(self, name: str, default: Any = None) -> Any:
        with self._explained():
            row = self._db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else default

    def set_note(self, name: str, value: Any) -> None:
        with self._explained(), self._db:
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])

    def add(
        self, arm: str, trials: Sequence[int], numbers: Sequence[np.ndarray], seconds: float
    ) -> None:
        """Keeps the first result of each trial, so none is counted twice."""
        blobs = [np.asarray(row, "<f8").tobytes() for row in numbers]
        with self._explained(), self._db:
            rows = [(arm, trial, blob) for trial, blob in zip(trials, blobs, strict=True)]
            self._db.executemany("INSERT OR IGNORE INTO trials VALUES (?, ?, ?)", rows)
            self.set_note("seconds", self.note("seconds", 0.0) + seconds)

    def trials(self, arm: str, count: int) -> dict[int, np.ndarray]:
        """Those of the first `count` trials that are done."""
        with self._explained():
            query = "SELECT trial, numbers FROM trials WHERE arm = ? AND trial < ? ORDER BY trial"
            rows = self._db.execute(query, [arm, count])
            return {trial: np.frombuffer(blob, "<f8") for trial, blob in rows}

    def trial_count(self) -> int:
        with self._explained():
            return int(self._db.execute("SELECT count(*) FROM trials").fetchone()[0])

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except (sqlite3.Error, OSError) as error:
            if "locked" in str(error):
                raise StorageError(f"Another audit is running in {self._folder}.") from None
            raise StorageError(
                f"Cannot use {self._folder}: {error}. Finished trials are kept, and the same "
                "command goes on from them."
            ) from None


def _require_own_folder(folder: pathlib.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (
        any((folder / name).exists() for name in ("result.json", "report.html"))
        and not (folder / FILE_NAME).exists()
    ):
        raise StorageError(
            f"{folder} holds the result of something else. Choose another output_dir."
        )
