"""Checks a trainer against DP-SGD by running all the probes through it."""

from collections.abc import Callable

from tfaudit.checker.probes import clipping, leaks, noise, sampling, step
from tfaudit.checker.probes.gauge import Gauge, NotRunError, Reading
from tfaudit.checker.results import Check, Finding, Measurement
from tfaudit.errors import TrainerError
from tfaudit.mechanism.samplers.base import sampler_named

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
