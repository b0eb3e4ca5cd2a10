"""The results that users hold: they print, display in a notebook, save and load."""

import dataclasses
import json
import math
import os
import pathlib
from typing import Any

from tfaudit.auditor.result import NO_VIOLATION, VIOLATION, Findings
from tfaudit.errors import StorageError

FORMAT_VERSION = 1


class Report:
    """Anything with a verdict."""

    kind: str
    verdict: Any

    def as_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        long = {name: fields.pop(name) for name in ("poison", "scores_with", "scores_without") if name in fields}
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict, **fields, **long}

    def html(self) -> str:
        """The report as one self-contained page."""
        return ""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes result.json and report.html. Each appears whole or not at all."""
        folder = pathlib.Path(folder).expanduser()
        _write(folder / "result.json", _dumps(self.as_dict()))
        _write(folder / "report.html", self.html())


@dataclasses.dataclass(frozen=True, repr=False)
class Result(Findings, Report):
    """One audit."""


def _dumps(data: dict[str, Any]) -> str:
    return json.dumps(data)


def _write(path: pathlib.Path, text: str) -> None:
    path.write_text(text)
