"""The public entry points for audits and checks."""

import contextlib
import dataclasses
import itertools
import logging
import os
import pathlib
import time
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from tfaudit.attacks.base import Attack
from tfaudit.attacks.canaries import OneRunAttack
from tfaudit.attacks.clipbkd import ClipBKD
from tfaudit.audits import scores
from tfaudit.audits.preparation import resolve_builder
from tfaudit.audits.session import Session
from tfaudit.audits.settings import Settings, resolve_trainer
from tfaudit.checker.check import run_check
from tfaudit.data.loading import to_records
from tfaudit.errors import SettingError
from tfaudit.mechanism.config import DPConfig
from tfaudit.report.progress import Bar
from tfaudit.report.results import (
    Outcome,
    Result,
    Sweep,
    presented,
    presented_sweep,
    require_free_folder,
)
from tfaudit.trials.digests import fingerprint
from tfaudit.trials.pools import placement
from tfaudit.trials.runner import Progress
from tfaudit.trials.store import holds_open_audit

Folder = str | os.PathLike[str] | None


def audit(
    build_model: Any,
    x: Any,
    y: Any,
    config: DPConfig,
    *,
    poison: Attack | OneRunAttack | None = None,
    progress: bool | None = None,
    command: str = "",
    **settings: Any,
) -> Result:
    """Proves a lower bound on the ε of training as `config` says, by attacking it.

    Args:
        build_model: a function without arguments that builds a Keras classifier, or the text
            "FILE.py:FUNCTION" or "FILE.keras". None for a trainer that takes arrays.
        x: the records; or, with y=None, a tf.data set of pairs or what `load_data` returned.
        y: their labels: integers, strings or one-hot rows.
        poison: the attack. By default a tuned `ClipBKD`.
        progress: whether to show a bar. By default, only on a terminal or in a notebook.
        command: what the report gives as the way to repeat this audit.
        settings: trials, alpha, delta, neighbours, init, trainer, output_dir and the others
            that docs/reference.md lists.
    """
    checked = Settings.of(settings)
    return _run(build_model, x, y, checked, [(config, checked)], poison, progress, command)[0]


def sweep(
    build_model: Any,
    x: Any,
    y: Any,
    configs: Sequence[DPConfig],
    *,
    inits: Sequence[str] = ("fixed",),
    poison: Attack | None = None,
    progress: bool | None = None,
    command: str = "",
    **settings: Any,
) -> Sweep:
    """A paired audit of each config from each start. They share data, poisons and compiled code."""
    common = Settings.of(settings)
    configs = list(configs) if isinstance(configs, Iterable) else [configs]
    inits = [inits] if isinstance(inits, str) else list(inits)
    if isinstance(poison, OneRunAttack) or "init" in settings or not configs or not inits:
        raise SettingError(
            "A sweep takes a paired attack, some configs, and its starts as inits=[…]."
        )
    cells = []
    for config, init in dict.fromkeys(itertools.product(map(_checked, configs), inits)):
        name = f"noise{config.noise_multiplier:.4g}-clip{config.l2_norm_clip:g}-{init}"
        name += "-" + fingerprint(dataclasses.astuple(config))[:6]
        folder = common.output_dir and pathlib.Path(common.output_dir, name)
        cells.append((config, dataclasses.replace(common, init=init, output_dir=folder)))
    require_free_folder(common.output_dir, "sweep")
    results = _run(build_model, x, y, common, cells, poison, progress, command)
    revealing = False
    if common.output_dir and not results[0].settings["public_data"]:
        revealing = holds_open_audit(pathlib.Path(common.output_dir).expanduser())
    return _saved(presented_sweep(results, command, revealing), common.output_dir)


def _checked(config: Any) -> DPConfig:
    if not isinstance(config, DPConfig):
        raise SettingError(f"config must be a tfaudit.DPConfig, not {type(config).__name__}.")
    return config


def _run(
    build_model: Any,
    x: Any,
    y: Any,
    common: Settings,
    cells: list[tuple[DPConfig, Settings]],
    poison: Any,
    progress: bool | None,
    command: str,
) -> list[Result]:
    began, attack = time.monotonic(), ClipBKD() if poison is None else poison
    if not isinstance(attack, (Attack, OneRunAttack)):
        raise SettingError(f"poison must be an attack such as tfaudit.ClipBKD(), not {attack!r}.")
    if build_model is None and common.trainer is None:
        raise SettingError("build_model may be None only for a trainer that takes arrays.")
    placement.share_gpu_memory()
    records, results = to_records(x, y), []
    for config, _ in cells:
        _checked(config).for_records(len(records.x))
    with contextlib.closing(
        Session(resolve_builder(build_model, common.python), records, common)
    ) as session:
        for config, settings in cells:
            with contextlib.closing(
                Progress() if progress is False else Bar(bool(progress))
            ) as listener:
                findings = session.audit(config, attack, settings, listener, began)
            results.append(_saved(presented(findings, command=command), settings.output_dir))
            began = time.monotonic()
    return results


def _saved(report: Any, folder: Folder) -> Any:
    if folder:
        report.save(folder)
    return report


def check_trainer(
    trainer: Any,
    *,
    sampling: str = "poisson",
    python: str | None = None,
    alpha: float = 1e-6,
    trial_timeout: float = 120,
    output_dir: Folder = None,
    command: str = "",
) -> Outcome:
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
    outcome = presented(check, command=command)
    if not outcome.passed:  # pytest cuts a failed assertion short, but shows the log in full.
        logging.getLogger("tfaudit").warning("%s", outcome)
    return _saved(outcome, output_dir)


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
) -> Result:
    """`epsilon_lower_bound`, with a verdict on `claimed_epsilon` and a report."""
    require_free_folder(output_dir, "scores")
    findings = scores.audit_scores(
        scores_with, scores_without, alpha, delta, group_size, threshold, claimed_epsilon
    )
    return _saved(presented(findings, command=command), output_dir)
