"""The results that users hold: they print, display in a notebook, save and load."""

import dataclasses
import html
import json
import math
import os
import pathlib
from typing import Any

import numpy as np

from tfaudit.audits.results import NO_VIOLATION, VIOLATION, AuditResult
from tfaudit.bounds.lower import Counts
from tfaudit.checker.results import Check, Finding, Measurement
from tfaudit.errors import StorageError
from tfaudit.report import text
from tfaudit.trials.store import FILE_NAME, REPORT_FILES

FORMAT_VERSION = 1
_LONG_FIELDS = ("poison", "scores_with", "scores_without")


class Report:
    """Anything with a verdict."""

    kind: str

    @property
    def verdict(self) -> str:
        raise NotImplementedError

    @property
    def passed(self) -> bool:
        """Whether no violation was found. `assert result` asks the same."""
        return self.verdict == NO_VIOLATION

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return _encodable(text.render(self))

    def html(self) -> str:
        """The report as one self-contained page."""
        from tfaudit.report import page  # Matplotlib takes a while to load.

        return _encodable(page.render(self))

    def _repr_html_(self) -> str:
        frame = 'sandbox style="width:100%;height:720px;border:0" title="tfaudit report"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def as_dict(self) -> dict[str, Any]:
        """What result.json holds. JSON has no inf or NaN: they are null, or text in scores."""
        fields = dict(sorted(vars(self).items(), key=lambda item: item[0] in _LONG_FIELDS))
        return _strict({"format_version": FORMAT_VERSION, "verdict": self.verdict, **fields})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes result.json and report.html. Each appears whole or not at all."""
        folder = pathlib.Path(folder).expanduser()
        lines = (
            f" {json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in self.as_dict().items()
        )
        _write(folder / "result.json", "{\n" + ",\n".join(lines) + "\n}\n")
        _write(folder / "report.html", self.html())


@dataclasses.dataclass(frozen=True, repr=False)
class Result(AuditResult, Report):
    """One audit. See `AuditResult` for its fields."""


@dataclasses.dataclass(frozen=True, repr=False)
class Outcome(Check, Report):
    """One check of a trainer. It is true if `passed`."""


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep(Report):
    """Several paired audits. Each bound holds at α; for the one verdict, they share it."""

    results: list[Result]
    command: str = ""
    kind: str = "sweep"
    holds_records: bool = False  # In its folder, where earlier sweeps may have left audits.

    @property
    def verdict(self) -> str:
        for result in self.results:
            for look in result.evidence["looks"]:
                shared = Counts(**{**look, "alpha": look["alpha"] / len(self.results)})
                if (
                    shared.epsilon(result.settings["delta"], result.evidence["poison_size"])
                    > result.claimed_epsilon
                ):
                    return VIOLATION
        return NO_VIOLATION


def presented(found: Any, **fields: Any) -> Any:
    """An audit's or a check's result, as users hold it."""
    return (Outcome if isinstance(found, Check) else Result)(**vars(found) | fields)


def presented_sweep(results: list[Any], command: str, holds_records: bool) -> Any:
    return Sweep(results, command, holds_records=holds_records)


def _strict(value: Any, in_list: bool = False) -> Any:
    if isinstance(value, Report):
        return value.as_dict()
    if dataclasses.is_dataclass(value) or isinstance(value, dict):
        return {
            key: _strict(part)
            for key, part in (value if isinstance(value, dict) else vars(value)).items()
        }
    if isinstance(value, (list, tuple)):
        return [_strict(part, in_list=True) for part in value]
    if isinstance(value, np.generic):
        value = value.item()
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


def load_result(folder: str | os.PathLike[str]) -> Any:
    """The audit, sweep or check that was saved in this folder."""
    path = pathlib.Path(folder).expanduser()
    path = path if path.is_file() else path / "result.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {data['format_version']}; upgrade tfaudit")
        return _from_dict(data)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"Cannot read a tfaudit result from {path}: {error}") from None


def _from_dict(data: dict[str, Any]) -> Any:
    fields = {key: value for key, value in data.items() if key not in ("format_version", "verdict")}
    if fields["kind"] == "sweep":
        fields["results"] = [_from_dict(result) for result in fields["results"]]
        return Sweep(**fields)
    if fields["kind"] == "check":
        fields["measurements"] = [Measurement(**line) for line in fields["measurements"]]
        fields["findings"] = [Finding(**finding) for finding in fields["findings"]]
        return Outcome(**fields)
    for name in ("scores_with", "scores_without"):
        fields[name] = [float(score) for score in fields[name]]
    for figures, names in (
        (fields, ("epsilon_upper", "claimed_epsilon")),
        (fields["curve_based"], fields["curve_based"]),
    ):
        figures.update({name: math.inf for name in names if figures[name] is None})
    # A result that does not say so itself dates from before records were kept out of it.
    fields.setdefault("holds_records", fields["settings"].get("public_data") is False)
    return Result(**fields)


def require_free_folder(folder: str | os.PathLike[str] | None, kind: str) -> None:
    """A report without stored trials may replace only one of its own kind."""
    if folder:
        path = pathlib.Path(folder).expanduser()
        reported = any((path / name).exists() for name in REPORT_FILES)
        taken = reported and (not (path / "result.json").exists() or load_result(path).kind != kind)
        if taken or (path / FILE_NAME).exists() or path.is_file():
            raise StorageError(f"{path} holds something else. Choose another output_dir.")
