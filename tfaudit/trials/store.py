"""Finished trials, in one SQLite file: every write is atomic, and nothing is pickled."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import pathlib
import shlex
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfaudit.errors import SettingError, StorageError
from tfaudit.trials.identity import VERSION, Identity, Part

FORMAT_VERSION = 2  # Format 1 has no digests, and seals nothing.
FILE_NAME = "trials.sqlite"
REPORT_FILES = ("result.json", "report.html")

_SCHEMA = f"""
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (arm TEXT, trial INTEGER, numbers BLOB NOT NULL, PRIMARY KEY (arm, trial));
PRAGMA user_version = {FORMAT_VERSION};
"""
_LATER_TABLES = """
CREATE TABLE IF NOT EXISTS digests (arm TEXT, trial INTEGER, digest, PRIMARY KEY (arm, trial));
CREATE TABLE IF NOT EXISTS learned (arm TEXT PRIMARY KEY, trial INTEGER, numbers BLOB NOT NULL);
"""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Trial(NamedTuple):
    """What is kept of one model: the numbers read from it, and `Observation.digest`."""

    numbers: np.ndarray
    digest: int | None


class Store:
    """The numbers read from each trial, and named notes in JSON. With no folder, in memory.

    The file stays locked while the store is open, and the system frees the lock if we are killed.

    Attributes:
        secret: seals whatever is computed from the records, and is never stored itself.
            Empty where nothing is sealed.
    """

    def __init__(
        self, folder: pathlib.Path | None, identity: Mapping[str, Part], secret: bytes = b""
    ) -> None:
        self.folder, self.secret = folder, secret
        with self._explained():
            if folder is not None:
                _require_own_folder(folder)
            self._db = sqlite3.connect(folder / FILE_NAME if folder else ":memory:", timeout=0)
        try:
            self._open(Identity(identity))
        except BaseException:
            self._db.close()
            raise

    def _open(self, identity: Identity) -> None:
        with self._explained():
            self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise StorageError(
                    f"{self.folder} has format {version}. Upgrade tfaudit to open it."
                )
            if version == 0:
                self._db.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
            if self._db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise ValueError("its pages do not fit together")
            if not self.trial_count():  # A run that failed at once binds nobody.
                self._db.executescript(f"DELETE FROM notes; PRAGMA user_version={FORMAT_VERSION};")
                self.set_note("salt", os.urandom(16).hex())
                self.set_note("identity", identity.stored())
            elif version == 1:
                self.secret = b""
        self._salt = self.note("salt", "")
        self._require_same(identity)
        with self._explained():
            self._db.executescript(_LATER_TABLES)

    def _require_same(self, identity: Identity) -> None:
        with self._explained():
            if not isinstance(stored := self.note("identity"), dict):
                raise ValueError("it does not say which audit it holds")
            if stored.get("version", 1) > VERSION:
                raise StorageError(f"A later release wrote {self.folder}. Upgrade tfaudit.")
        if not (changed := identity.objections(stored)):
            return
        differences = "; ".join(changed.values())
        remedy = "Choose another output_dir."
        if [*changed] == ["noise_multiplier"]:  # Another release may calibrate ε otherwise.
            remedy += (
                f" To go on with that audit, pass --output_dir={shlex.quote(str(self.folder))} and "
                f"--noise_multiplier={stored['noise_multiplier']!r}, without --epsilon."
            )
        if "attack" in changed:
            remedy += (
                f" To go on with that audit, pass --attack={shlex.quote(str(stored['attack']))}."
            )
        raise SettingError(f"{self.folder} holds another audit: {differences}. {remedy}")

    def require_same_arm(self, arm: str, checksum: float) -> None:
        """A poison is computed anew on each run. Rounding may differ; anything more may not."""
        stored = self.sealed_note(f"arm {arm}")
        if stored is None:
            self.set_sealed_note(f"arm {arm}", checksum)
        elif not math.isclose(stored, checksum, rel_tol=1e-3, abs_tol=1e-3):
            raise SettingError(
                f"{self.folder} holds trials of another poison or start than this run computes, "
                "perhaps from other library versions. Choose another output_dir."
            )

    def note(self, name: str, default: Any = None) -> Any:
        with self._explained():
            row = self._db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
            return json.loads(row[0]) if row else default

    def set_note(self, name: str, value: object) -> None:
        with self._explained(), self._db:
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])

    def sealed_note(self, name: str) -> Any:
        value = self.note(name)
        if value is None or not self.secret:
            return value
        with self._explained():
            return json.loads(self._flipped(name, bytes.fromhex(value)))

    def set_sealed_note(self, name: str, value: object) -> None:
        """For what is computed from the records. Each may be set only once."""
        if self.secret:
            value = self._flipped(name, json.dumps(value).encode()).hex()
        self.set_note(name, value)

    def _flipped(self, name: str, data: bytes) -> bytes:
        """Seals or unseals: XOR with a stream that belongs to this name in this file."""
        if not self.secret:
            return data
        stream = hashlib.shake_256(self.secret + f"{self._salt} {name}".encode()).digest(len(data))
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()

    def add(
        self, arm: str, trials: dict[int, Trial], seconds: float, learned: np.ndarray | None = None
    ) -> None:
        """Keeps the first result of each trial, so none is counted twice."""
        with self._explained(), self._db:
            if learned is not None:
                last = max(trials)
                blob = self._flipped(f"{arm} {last} learned", learned.astype("<f4").tobytes())
                self._db.execute("REPLACE INTO learned VALUES (?, ?, ?)", [arm, last, blob])
            for at, (numbers, digest) in trials.items():
                blob = self._flipped(f"{arm} {at}", np.asarray(numbers, "<f8").tobytes())
                self._db.execute("INSERT OR IGNORE INTO trials VALUES (?, ?, ?)", [arm, at, blob])
                if digest is not None:
                    row = arm, at, digest
                    self._db.execute("INSERT OR IGNORE INTO digests VALUES (?, ?, ?)", row)
            self.set_note("seconds", self.note("seconds", 0.0) + seconds)

    def trials(self, arm: str, count: int) -> dict[int, Trial]:
        """Those of the first `count` trials that are done."""
        query = (
            "SELECT trial, numbers, digest FROM trials LEFT JOIN digests USING (arm, trial) "
            "WHERE arm = ? AND trial < ? ORDER BY trial"
        )
        with self._explained():
            return {
                at: Trial(np.frombuffer(self._flipped(f"{arm} {at}", blob), "<f8"), digest)
                for at, blob, digest in self._db.execute(query, [arm, count])
            }

    def learned(self, arm: str) -> np.ndarray | None:
        """What was learned from all the stored trials of an arm."""
        with self._explained():
            for last, blob in self._db.execute(
                "SELECT trial, numbers FROM learned WHERE arm = ?", [arm]
            ):
                return np.frombuffer(self._flipped(f"{arm} {last} learned", blob), "<f4")
        return None

    def trial_count(self, arm: str | None = None) -> int:
        query = "SELECT count(*) FROM trials WHERE arm = coalesce(?, arm)"
        with self._explained():
            return int(self._db.execute(query, [arm]).fetchone()[0])

    def close(self) -> None:
        self._db.close()

    def set_aside(self) -> pathlib.Path:
        """Closes the store, and moves it with its report to a new subfolder, which it returns."""
        assert self.folder is not None
        self.close()
        places = (self.folder / f"earlier-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        with self._explained():
            place.mkdir()
            for name in (*REPORT_FILES, FILE_NAME):
                if (self.folder / name).exists():
                    (self.folder / name).rename(place / name)
        return place

    def reveals_records(self) -> bool:
        """Whether these trials, or an audit that was set aside here, are open to any reader."""
        earlier = self.folder.glob("earlier-*") if self.folder else ()
        with self._explained():
            return not self.secret or any(map(_reveals_records, earlier))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise StorageError(f"Another audit is running in {self.folder}.") from None
            if code in _DAMAGE or not (code or isinstance(error, OSError)):
                raise StorageError(
                    f"{FILE_NAME} in {self.folder} is damaged ({error}), so its trials cannot be "
                    "used. Restore it from a backup, or choose another output_dir."
                ) from None
            raise StorageError(
                f"Cannot use {self.folder}: {error}. Finished trials are kept, and once that is "
                "mended the same command goes on from them."
            ) from None


def holds_open_audit(folder: pathlib.Path) -> bool:
    """Whether an audit below a sweep's folder, of this sweep or another, may hold records."""
    try:
        return any(_reveals_records(file.parent) for file in folder.rglob(FILE_NAME))
    except (sqlite3.Error, OSError):
        return True


def _reveals_records(folder: pathlib.Path) -> bool:
    result, trials = folder / "result.json", folder / FILE_NAME
    if result.exists():
        return b'"holds_records": false' not in result.read_bytes()
    if not trials.exists():
        return False
    with contextlib.closing(sqlite3.connect(trials)) as db:
        return bool(db.execute("PRAGMA user_version").fetchone()[0] == 1)


def _require_own_folder(folder: pathlib.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any((folder / name).exists() for name in REPORT_FILES):
        if not (folder / FILE_NAME).exists():
            raise StorageError(
                f"{folder} holds the result of something else. Choose another output_dir."
            )
        if not (folder / FILE_NAME).stat().st_size:  # SQLite would take it for a new one.
            raise ValueError("it is empty")
