"""Makes a report of any result: one that was just found, or one that was saved."""

import json
import os
import pathlib
from typing import Any, overload

from tfaudit.audits.results import AuditResult
from tfaudit.checker.results import CheckResult
from tfaudit.errors import StorageError
from tfaudit.report.audit import AuditReport, ScoresReport
from tfaudit.report.base import FORMAT_VERSION, Report
from tfaudit.report.check import CheckReport
from tfaudit.report.sweep import SweepReport
from tfaudit.trials.store import FILE_NAME, REPORT_FILES

# Any other kind is an audit of models that tfaudit trained, and its evidence has the words.
_REPORTS: dict[str, type[Report]] = {
    "scores": ScoresReport,
    "sweep": SweepReport,
    "check": CheckReport,
}


@overload
def report_of(found: AuditResult, command: str = "") -> AuditReport: ...
@overload
def report_of(found: CheckResult, command: str = "") -> CheckReport: ...
def report_of(found: AuditResult | CheckResult, command: str = "") -> Report:
    """A result as users hold it, with the command that repeats it."""
    return _REPORTS.get(found.kind, AuditReport)(**vars(found) | {"command": command})


def load_result(folder: str | os.PathLike[str]) -> Any:
    """The audit, sweep or check that was saved in this folder. Only the caller knows which."""
    path = pathlib.Path(folder).expanduser()
    path = path if path.is_file() else path / "result.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {data['format_version']}; upgrade tfaudit")
        return _REPORTS.get(data["kind"], AuditReport).from_stored(data)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StorageError(f"Cannot read a tfaudit result from {path}: {error}") from None


def require_free_folder(folder: str | os.PathLike[str] | None, kind: str) -> None:
    """A report without stored trials may replace only one of its own kind."""
    if folder:
        path = pathlib.Path(folder).expanduser()
        reported = any((path / name).exists() for name in REPORT_FILES)
        taken = reported and (not (path / "result.json").exists() or load_result(path).kind != kind)
        if taken or (path / FILE_NAME).exists() or path.is_file():
            raise StorageError(f"{path} holds something else. Choose another output_dir.")
