"""Which probes a check runs."""

import dataclasses

from tfaudit.checker.probes import clipping, layers, leaks, noise, sampling, step
from tfaudit.checker.probes.base import ProbeFunction
from tfaudit.mechanism.samplers.poisson import Poisson
from tfaudit.mechanism.samplers.shuffle import Shuffle


@dataclasses.dataclass(frozen=True)
class Probe:
    """One experiment on a trainer, and one line of the report."""

    name: str
    read: ProbeFunction
    needs: tuple[ProbeFunction, ...] = ()  # Earlier probes that must have passed.
    essential: bool = False  # Without it a check is inconclusive.
    sampler: type | None = None  # The one claim that it can judge. By default any.
    tests: int = 0  # The most p-values that it looks at. All tests share α equally.


_CLIPPED, _COUNTED = (clipping.clipping,), (sampling.divisor,)
_NOISED = (step.step_size, noise.scale, noise.across_steps)

PROBES = [
    Probe("step size", step.step_size),
    Probe("clipping", clipping.clipping, essential=True, tests=1),
    Probe("divisor", sampling.divisor),
    Probe("sampler", sampling.poisson, _COUNTED, essential=True, sampler=Poisson, tests=7),
    Probe("sampler", sampling.shuffle, _COUNTED, essential=True, sampler=Shuffle),
    Probe("noise scale", noise.scale, essential=True, tests=5),
    Probe("noise shape", noise.shape, tests=1),
    Probe("noise across variables", noise.across_variables, tests=1),
    Probe("noise across runs", noise.across_runs, tests=1),
    Probe("noise across steps", noise.across_steps, _COUNTED, tests=1),
    Probe("empty batches", noise.empty_batches, _NOISED, sampler=Poisson, tests=1),
    Probe("biases", layers.biases, _CLIPPED),
    Probe("shared layers", layers.shared, _CLIPPED),
    Probe("sequence inputs", layers.sequences, _CLIPPED),
    Probe("convolutions", layers.convolutions, _CLIPPED),
    Probe("embeddings", layers.embeddings, _CLIPPED),
    Probe("batch normalization", leaks.batch_statistics),
    Probe("overflow", leaks.overflow, _CLIPPED),
    Probe("regularizers", leaks.regularizer, _CLIPPED),
]
