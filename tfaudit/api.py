"""The public entry points for audits."""

import contextlib
import dataclasses
import time
from typing import Any

from tfaudit.auditor.session import Session
from tfaudit.auditor.settings import Settings
from tfaudit.auditor.subject import resolve_builder
from tfaudit.data.records import as_records
from tfaudit.poisons.clipbkd import ClipBKD
from tfaudit.report.results import Result
from tfaudit.trials.lab import Progress


def audit(build_model, x, y, config, *, poison=None, progress=False, **keywords):
    settings = Settings.of(keywords)
    with contextlib.closing(Session(resolve_builder(build_model, settings.python), as_records(x, y), settings)) as session:
        result = Result(**vars(session.audit(config, poison or ClipBKD(), settings, Progress(), time.monotonic())))
    if settings.output_dir:
        result.save(settings.output_dir)
    return result
