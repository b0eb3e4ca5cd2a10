"""Checks a trainer against DP-SGD by running all the probes through it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tfaudit.audits.results import NO_VIOLATION, VIOLATION, versions
from tfaudit.checker.probes import clipping, leaks, noise, sampling, step
from tfaudit.checker.probes.gauge import Finding, Gauge, NotRunError, Reading
from tfaudit.errors import TrainerError
from tfaudit.mechanism.samplers.base import sampler_named

INCONCLUSIVE = "inconclusive"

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
_ESSENTIAL = ("clipping", "sampler", "noise scale")


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One probe's line. `status` is "ok", "leak", "differs" or "not run"."""

    probe: str
    status: str
    claimed: str
    measured: str


@dataclasses.dataclass(frozen=True, repr=False)
class Check:
    measurements: list[Measurement]
    findings: list[Finding]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=versions)
    command: str = ""
    kind: str = "check"

    @property
    def not_run(self) -> list[str]:
        return [line.probe for line in self.measurements if line.status == "not run"]

    @property
    def verdict(self) -> str:
        if any(finding.leak for finding in self.findings):
            return VIOLATION
        return INCONCLUSIVE if set(_ESSENTIAL) & set(self.not_run) else NO_VIOLATION

    @property
    def reason(self) -> str:
        """Why an inconclusive check is so: the first probe that did not run holds up the others."""
        if self.verdict != INCONCLUSIVE:
            return ""
        first = next(line for line in self.measurements if line.status == "not run")
        return f"the {first.probe} probe did not run, since {first.measured}"

    @property
    def passed(self) -> bool:
        """Nothing was found, and the clipping, the sampler and the noise were all measured."""
        return self.verdict == NO_VIOLATION and not self.findings

    def __bool__(self) -> bool:
        return self.passed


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
