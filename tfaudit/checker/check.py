"""Checks a trainer against DP-SGD by running all the probes through it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from tfaudit.checker.keras_adapter import KerasAdapter
from tfaudit.checker.probes.base import Checker, NotRunError, Reading
from tfaudit.checker.results import CheckResult, Finding, Measurement
from tfaudit.checker.table import PROBES, Probe
from tfaudit.errors import TrainerError, require_number
from tfaudit.mechanism.samplers.base import Sampler, sampler_named
from tfaudit.trials import functions
from tfaudit.trials.pools import local


def run_check(
    trainer: Callable[..., object],
    sampling: str,
    python: str | None,
    alpha: float,
    trial_timeout: float,
) -> CheckResult:
    sampler = sampler_named(sampling)
    require_number("alpha", alpha, below=1)
    require_number("trial_timeout", trial_timeout)
    # One worker: noise must be fresh from run to run within one process.
    adapter = functools.partial(KerasAdapter, trainer)
    with contextlib.closing(local.Workers(adapter, 1, python, trial_timeout)) as pool:
        check = run_probes(Checker(lambda job: list(pool.run([job]))[-1][1], sampler), alpha)
    settings = {"trainer": functions.label(trainer), "sampling": sampling, "alpha": alpha}
    return dataclasses.replace(check, settings=settings)


def run_probes(checker: Checker, alpha: float) -> CheckResult:
    probes, measurements, findings = _probes_for(checker.sampler), [], []
    checker.test_alpha = alpha / sum(probe.tests for probe in probes)
    for probe in probes:
        line = functools.partial(Measurement, probe.name, essential=probe.essential)
        try:
            reading = _read(probe, checker)
        except NotRunError as error:
            measurements.append(line("not run", "", str(error)))
            continue
        leak = bool(reading.leak)
        if reading.cause is None:
            checker.passed.add(probe.read)
        else:
            evidence = f"Claimed: {reading.claimed}. Measured: {reading.measured}. {reading.remedy}"
            findings.append(Finding(probe.name, reading.cause, evidence.strip(), leak))
        status = "ok" if reading.cause is None else "leak" if leak else "differs"
        measurements.append(line(status, reading.claimed, reading.measured))
    if len(checker.refusals) == checker.runs:
        first = checker.refusals[0].rstrip()
        raise TrainerError(f"The trainer raised an error on every probe. The first:\n{first}")
    return CheckResult(measurements, findings)


def _probes_for(sampler: Sampler) -> list[Probe]:
    """Those for other samplers are left out. But an essential line stays, as not run."""
    chosen = {}
    for probe in PROBES:
        if probe.sampler in (None, type(sampler)):  # A subclass draws by another law.
            chosen[probe.name] = probe
        elif probe.essential:
            chosen.setdefault(probe.name, Probe(probe.name, _no_test, essential=True))
    return list(chosen.values())


def _no_test(checker: Checker) -> Reading:
    raise NotRunError(f"it has no test for {checker.sampler.adjective} batches")


def _read(probe: Probe, checker: Checker) -> Reading:
    for other in PROBES:
        if other.read in probe.needs and other.read not in checker.passed:
            raise NotRunError(f"it cannot be read unless the {other.name} probe passes")
    checker.tests_left = probe.tests
    return probe.read(checker)
