"""The public entry points for audits and checks."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from numpy.typing import ArrayLike

from tfaudit.attacks.base import Attack
from tfaudit.audits import scores
from tfaudit.audits.announcement import announcement
from tfaudit.audits.designs import choose_attack, design_of
from tfaudit.audits.keywords import Keywords, take
from tfaudit.audits.preparation import ModelSource, resolve_builder
from tfaudit.audits.session import Session
from tfaudit.audits.settings import Folder, Settings, Trainer, resolve_trainer
from tfaudit.audits.training import Cell, Training
from tfaudit.checker.check import run_check
from tfaudit.data.loading import to_records
from tfaudit.data.records import Records, did_you_mean
from tfaudit.errors import SettingError
from tfaudit.mechanism.config import DPConfig
from tfaudit.report.audit import AuditReport
from tfaudit.report.check import CheckReport
from tfaudit.report.progress import Bar
from tfaudit.report.results import report_of, require_free_folder
from tfaudit.report.sweep import SweepReport
from tfaudit.trials import folders
from tfaudit.trials.pools import placement
from tfaudit.trials.runner import Progress
from tfaudit.trials.store import holds_open_audit

_Report = TypeVar("_Report", AuditReport, SweepReport, CheckReport)


def audit(
    build_model: ModelSource,
    x: Any,
    y: Any = None,
    config: DPConfig | None = None,
    *,
    poison: Attack | str | None = None,
    progress: bool | None = None,
    command: str = "",
    **settings: Unpack[Keywords],
) -> AuditReport:
    """Proves a lower bound on the ε of training as `config` says, by attacking it.

    Args:
        build_model: a function without arguments that builds a Keras classifier; or "lr", "fnn",
            "cnn", "FILE.py:FUNCTION" or "FILE.keras". None for a trainer that takes arrays.
        x: the records; or, without y, a tf.data set of pairs or what `load_data` returned.
        y: their labels: integers, strings or one-hot rows.
        config: without it, the settings epochs, batch_size, epsilon and so on make one.
        poison: an attack, its name, or "FILE.py:CLASS". By default a `CanaryPool`; or a tuned
            `ClipBKD`, if a setting is given that only paired trials have, or the data has
            very few features.
        progress: whether to say what runs, and show a bar. By default, only on a terminal or in
            a notebook.
        command: what the report gives as the way to repeat this audit.
        settings: as the flags of `python -m tfaudit.run`, which docs/reference.md lists.
    """
    if isinstance(y, DPConfig) and config is None:
        y, config = None, y
    began, records = time.monotonic(), to_records(x, y)
    cells = _cells(None if config is None else [config], settings, len(records.x))
    if len(cells) > 1:
        raise SettingError("Several values of a setting make a sweep: call tfaudit.sweep.")
    attack = choose_attack(poison, records, [cells[0].settings])
    return _run(build_model, records, attack, cells, progress, command, began)[0]


def sweep(
    build_model: ModelSource,
    x: Any,
    y: Any = None,
    configs: Sequence[DPConfig] | None = None,
    *,
    inits: Sequence[str] = (Settings.init,),
    poison: Attack | str | None = None,
    progress: bool | None = None,
    command: str = "",
    **settings: Unpack[Keywords],
) -> SweepReport:
    """An audit of each config from each start. They share data, poisons and compiled code.

    Without `configs`, lists for epsilon, noise_multiplier and l2_norm_clip give every combination.
    """
    began, records = time.monotonic(), to_records(x, y)
    if configs is not None:
        configs = list(configs) if isinstance(configs, Iterable) else [configs]
    inits = list(dict.fromkeys([inits] if isinstance(inits, str) else inits))
    cells = [
        cell._replace(settings=dataclasses.replace(cell.settings, init=init))
        for cell in _cells(configs, settings, len(records.x))
        for init in inits
    ]
    attack = choose_attack(poison, records, [cell.settings for cell in cells])
    if not design_of(attack).sweeps or "init" in settings or not cells:
        raise SettingError(
            "A sweep takes a pool or a paired attack, some configs, and its starts as inits=[…]."
        )
    results = _run(build_model, records, attack, cells, progress, command, began, as_sweep=True)
    folder = cells[0].settings.folder
    revealing = bool(folder and not records.public and holds_open_audit(folder))
    return _saved(SweepReport(results, command, revealing), folder)


def _cells(
    configs: Sequence[DPConfig] | None, keywords: Mapping[str, object], records: int
) -> list[Cell]:
    for name in keywords.keys() - Keywords.__annotations__:
        raise SettingError(
            f"Unknown setting {name!r}.{did_you_mean(name, Keywords.__annotations__)}"
        )
    settings, training = take(Settings, keywords), take(Training, keywords)
    if configs is None:
        return list({cell.config: cell for cell in training.cells(settings, records)}.values())
    for name in keywords.keys() & vars(training):
        raise SettingError(f"The config says how to train: give it or {name}, not both.")
    for config in configs:
        if not isinstance(config, DPConfig):
            raise SettingError(f"config must be a tfaudit.DPConfig, not {type(config).__name__}.")
    sized = (dataclasses.replace(config, records=records, seed=None) for config in configs)
    return [Cell(config, settings) for config in dict.fromkeys(sized)]


def _run(
    build_model: ModelSource,
    records: Records,
    attack: Attack,
    cells: list[Cell],
    progress: bool | None,
    command: str,
    began: float,
    as_sweep: bool = False,
) -> list[AuditReport]:
    common, results = cells[0].settings, []
    if build_model is None and common.trainer is None:
        raise SettingError("build_model may be None only for a trainer that takes arrays.")
    placement.share_gpu_memory()
    builder = resolve_builder(build_model, records, common.python)
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    if progress:
        print(announcement(build_model, records, attack, cells), flush=True)
    with contextlib.closing(Session(builder, records, attack, common)) as session:
        cells = [session.checked(cell) for cell in cells]
        if isinstance(default := common.output_dir, folders.DefaultFolder):
            audits = [session.identity(cell) for cell in cells]
            default.path = folders.find(default.path, audits, "noise*" if as_sweep else ".")
        if as_sweep and common.folder:
            require_free_folder(common.folder, "sweep")
            cells = [cell.within(common.folder) for cell in cells]
        for cell in cells:
            with contextlib.closing(Bar() if progress else Progress()) as listener:
                found = session.audit(cell, common.folder, listener, began, len(cells))
            results.append(_saved(report_of(found, command=command), cell.settings.folder))
            if as_sweep and found.interrupted:
                raise KeyboardInterrupt
            began = time.monotonic()
    return results


def _saved(report: _Report, folder: Folder) -> _Report:
    if folder:
        report.save(folder)
    return report


def check_trainer(
    trainer: Trainer | str,
    *,
    sampling: str = "poisson",
    python: str | None = None,
    alpha: float = 1e-6,
    trial_timeout: float = 120,
    output_dir: Folder = None,
    command: str = "",
) -> CheckReport:
    """Measures whether `trainer(model, loss, x, y, config)` is DP-SGD. In a test, assert it.

    Args:
        trainer: the function, or "FILE.py:FUNCTION".
        sampling: the sampling that it claims, "poisson" or "shuffle".
        python: the interpreter that runs it.
        alpha: the chance of any false finding. Small, so that a test suite does not flake.
        trial_timeout: seconds after which one probe's training counts as hung.
        output_dir: gets result.json and report.html.
    """
    require_free_folder(output_dir, "check")
    check = run_check(resolve_trainer(trainer, python), sampling, python, alpha, trial_timeout)
    report = report_of(check, command=command)
    if not report.passed:  # pytest cuts a failed assertion short, but shows the log in full.
        logging.getLogger("tfaudit").warning("%s", report)
    return _saved(report, output_dir)


def audit_scores(
    scores_with: ArrayLike,
    scores_without: ArrayLike,
    *,
    alpha: float = 0.05,
    delta: float = 1e-5,
    group_size: int = 1,
    threshold: float | None = None,
    claimed_epsilon: float | None = None,
    output_dir: Folder = None,
    command: str = "",
) -> AuditReport:
    """`epsilon_lower_bound`, with a verdict on `claimed_epsilon` and a report."""
    require_free_folder(output_dir, "scores")
    found = scores.audit_scores(
        scores_with, scores_without, alpha, delta, group_size, threshold, claimed_epsilon
    )
    return _saved(report_of(found, command=command), output_dir)
