"""Finds the folder of an audit or a sweep that the user did not name."""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import re
import sqlite3
from collections.abc import Sequence

from tfaudit.trials.digests import fingerprint
from tfaudit.trials.identity import Identity, Json, Role
from tfaudit.trials.store import FILE_NAME

_FIRST_DEFAULT_TRIALS = 500


@dataclasses.dataclass
class DefaultFolder(os.PathLike[str]):
    """An `output_dir` whose name starts with `path`. The audit completes it."""

    path: pathlib.Path

    @classmethod
    def named_after(cls, source: str) -> "DefaultFolder":
        stem = "".join(c if c.isalnum() else "_" for c in os.path.basename(source))[:40]
        return cls(pathlib.Path("tfaudit-results", stem))

    def __fspath__(self) -> str:
        return str(self.path)


def find(stem: pathlib.Path, audits: Sequence[Identity], below: str = ".") -> pathlib.Path:
    """The folder STEM-… for these audits, whose stores are in the folders that match `below`."""
    deciding = [Identity(audit.having(Role.BINDS) | audit.having(Role.NAMES)) for audit in audits]
    # The first releases named folders otherwise, with shorter digests. Those are found by content.
    for folder in sorted(stem.parent.glob("*")):
        older = re.fullmatch(re.escape(stem.name) + "-[0-9a-f]{6,8}", folder.name)
        held = _audits_in(folder, below) if older else []
        if held and all(any(_may_be(ours, one) for ours in deciding) for one in held):
            return folder

    name = f"{stem}-{fingerprint([audit.name() for audit in audits])[:10]}"
    private = Identity({key: part for key, part in audits[0].items() if part.secret})
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(  # Names tell nothing of private records, so other records get the next number.
        folder
        for folder in map(pathlib.Path, names)
        if not any(map(private.differences, _audits_in(folder, below)))
    )


def _may_be(ours: Identity, held: dict[str, Json]) -> bool:
    """An unfinished audit did not record its claim, which changes no trial."""
    return set(ours.differences(held)) <= {"claimed_epsilon"} - held.keys()


def _audits_in(folder: pathlib.Path, below: str) -> list[dict[str, Json]]:
    """Each one's stored identity, with its result's settings. It takes no lock."""
    found = []
    for file in folder.glob(f"{below}/{FILE_NAME}"):
        result, uri = file.with_name("result.json"), f"{file.absolute().as_uri()}?immutable=1"
        with (
            contextlib.suppress(sqlite3.Error, OSError, ValueError, TypeError, KeyError),
            contextlib.closing(sqlite3.connect(uri, uri=True)) as db,
        ):
            [(stored,)] = db.execute("SELECT value FROM notes WHERE name = 'identity'")
            asked = json.loads(result.read_bytes())["settings"] if result.exists() else {}
            for (plan,) in db.execute("SELECT value FROM notes WHERE name = 'calibration'"):
                if not asked and (aim := json.loads(plan)[0]) != _FIRST_DEFAULT_TRIALS:
                    asked = {"trials": aim}
            found.append(asked | json.loads(stored))
    return found
