"""Checks a trainer against DP-SGD by running all the probes through it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tfaudit.checker.keras_adapter import Prober
from tfaudit.checker.probes import clipping, leaks, noise, sampling, step
from tfaudit.checker.probes.gauge import Gauge, NotRunError, Reading
from tfaudit.checker.results import Check, Finding, Measurement
from tfaudit.errors import TrainerError, require_number
from tfaudit.mechanism.samplers.base import sampler_named
from tfaudit.trials import functions
from tfaudit.trials.pools import local

# In order: a probe may rest on earlier ones.
PROBES: dict[str, Callable[[Gauge], Reading]] = {
    "step size": step.step_size,
    "clipping": clipping.clipping,
    "divisor": sampling.divisor,
    "sampler": sampling.sampler,
    "noise scale": noise.scale,
    "noise shape": noise.shape,
    "noise across variables": noise.across_variables,
    "noise across runs": noise.across_runs,
    "noise across steps": noise.across_steps,
    "empty batches": noise.empty_batches,
    **clipping.LAYER_PROBES,
    "batch normalization": leaks.batch_statistics,
    "overflow": leaks.overflow,
    "regularizers": leaks.regularizer,
}


def run_check(
    trainer: Any, sampling: str, python: str | None, alpha: float, trial_timeout: float
) -> Check:
    sampler_named(sampling)
    require_number("alpha", alpha, below=1)
    require_number("trial_timeout", trial_timeout)
    # One worker: noise must be fresh from run to run within one process.
    adapter = functools.partial(Prober, trainer)
    with contextlib.closing(local.Workers(adapter, 1, python, trial_timeout)) as pool:
        check = run_probes(Gauge(lambda job: list(pool.run([job]))[-1][1], sampling, alpha))
    settings = {"trainer": functions.label(trainer), "sampling": sampling, "alpha": alpha}
    return dataclasses.replace(check, settings=settings)


def run_probes(gauge: Gauge) -> Check:
    measurements, findings, tracebacks = [], [], []
    for name, probe in PROBES.items():
        if probe is noise.empty_batches and sampler_named(gauge.sampling).fixed_size:
            continue
        try:
            claimed, measured, cause, leak, remedy = probe(gauge)
        except NotRunError as error:
            measurements.append(Measurement(name, "not run", "", str(error)))
            tracebacks += [error.traceback] if error.traceback else []
            continue
        if cause is None:
            gauge.passed.add(name)
        else:
            evidence = f"Claimed: {claimed}. Measured: {measured}. {remedy}".strip()
            findings.append(Finding(name, cause, evidence, bool(leak)))
        status = "ok" if cause is None else "leak" if leak else "differs"
        measurements.append(Measurement(name, status, claimed, measured))
    if tracebacks and not gauge.has_trained:
        raise TrainerError(
            f"The trainer raised an error on every probe. The first:\n{tracebacks[0].rstrip()}"
        )
    return Check(measurements, findings)
