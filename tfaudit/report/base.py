"""What users can do with any result: print it, display it in a notebook, and save it."""

import base64
import dataclasses
import html
import json
import math
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Self

import jinja2
import numpy as np

from tfaudit.audits.evidence import Stored
from tfaudit.audits.verdicts import Judged
from tfaudit.errors import StorageError
from tfaudit.report import plots
from tfaudit.report.document import Document
from tfaudit.report.looks import LOOKS

FORMAT_VERSION = 1
_LONG_FIELDS = ("poison", "scores_with", "scores_without")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfaudit.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Report(Judged):
    """A result as users hold it. Each kind is a dataclass that writes its own `document`."""

    @property
    def kind(self) -> str:
        """Its name in result.json."""
        raise NotImplementedError

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        derived = "format_version", "verdict", "kind"
        return cls(**{key: value for key, value in stored.items() if key not in derived})

    def document(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return _encodable(self.document().text())

    def for_terminal(self) -> str:
        """The text, with the verdict in colour if stdout can show that."""
        wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        return _encodable(self.document().text(colour=wanted and sys.stdout.isatty()))

    def html(self) -> str:
        """The report as one page, with no script and nothing to fetch."""
        page = _TEMPLATES.get_template("report.html.jinja").render(
            document=self.document(),
            looks=LOOKS,
            image=lambda f: base64.b64encode(plots.svg(f)).decode(),
        )
        return _encodable(page)

    def _repr_html_(self) -> str:
        frame = 'sandbox style="width:100%;height:720px;border:0" title="tfaudit report"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def as_dict(self) -> Stored:
        """What result.json holds. JSON has no inf or NaN: they are null, or text in scores."""
        fields = dict(sorted(vars(self).items(), key=lambda item: item[0] in _LONG_FIELDS))
        head = {"format_version": FORMAT_VERSION, "verdict": self.verdict, "kind": self.kind}
        return {key: _strict(value) for key, value in (head | fields).items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes result.json and report.html. Each appears whole or not at all."""
        folder = pathlib.Path(folder).expanduser()
        lines = (
            f" {json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in self.as_dict().items()
        )
        _write(folder / "result.json", "{\n" + ",\n".join(lines) + "\n}\n")
        _write(folder / "report.html", self.html())


def _strict(value: object, in_list: bool = False) -> object:
    if isinstance(value, Report):
        return value.as_dict()
    if isinstance(value, Mapping):
        return {key: _strict(part) for key, part in value.items()}
    if dataclasses.is_dataclass(value):
        return _strict(vars(value))
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [_strict(part, in_list=True) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value) if in_list else None
    return _encodable(value) if isinstance(value, str) else value


def _encodable(words: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return words.encode(errors="backslashreplace").decode()


def _write(path: pathlib.Path, content: str) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(content, encoding="utf-8", errors="backslashreplace")
        unfinished.replace(path)
    except OSError as error:
        if unfinished.exists():
            unfinished.unlink()
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
