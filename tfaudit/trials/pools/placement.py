"""Decides who trains, and where."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import psutil

from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.backends.user import UserTrials
from tfaudit.trials.jobs import FinishedJob, Job, TrainingSetup
from tfaudit.trials.pools import local
from tfaudit.trials.pools.cluster import Cluster

_WORKER_BYTES = 2**30
_WORTH_STARTING_WORKERS = 20.0  # Seconds of training. Each has to import TensorFlow.


def share_gpu_memory() -> None:
    """Call before a model is built: TensorFlow would take nearly all of it from the workers."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


class OnDemand:
    """A pool that opens when it is first needed, and again after it was closed."""

    def __init__(
        self, setup: TrainingSetup, open_: Callable[[TrainingSetup], local.Pool[Job, FinishedJob]]
    ) -> None:
        self._setup, self._open = setup, open_
        self._pool: local.Pool[Job, FinishedJob] | None = None

    def send_candidates(self, inputs: np.ndarray) -> None:
        if inputs is not self._setup.candidates:
            self.close()
            self._setup = dataclasses.replace(self._setup, candidates=inputs)

    def _opened(self) -> local.Pool[Job, FinishedJob]:
        self._pool = self._pool or self._open(self._setup)
        return self._pool

    @property
    def size(self) -> int:
        return self._opened().size

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, FinishedJob]]:
        return self._opened().run(jobs)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


def open_pool(
    setup: TrainingSetup,
    config: DPConfig,
    models: int,
    python: str | None = None,
    workers: int | None = None,
    trial_timeout: float | None = None,
    ray_address: str | None = None,
) -> local.Pool[Job, FinishedJob]:
    """A pool that runs `Job`s of this setup; about `models` trials in all."""
    built_in = setup.trainer is None
    backend = functools.partial(_engine if built_in else UserTrials, setup)
    # XLA leaves half of an AVX-512 unit idle unless told. Drawing noise takes twice as long then.
    flags = f"--xla_cpu_prefer_vector_width=512 {os.environ.get('XLA_FLAGS', '')}"
    environment = {"XLA_FLAGS": flags} if built_in else {}
    if setup.build_model is None:  # The trainer builds its own model, on its own backend.
        environment["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND", "")
    if ray_address:
        return Cluster(backend, ray_address, local.worker_environment(threads=1) | environment)
    if workers is None:
        workers = _default_workers(setup, config, models)
    if not workers:
        return local.InProcess(backend)
    # The engine cannot hang, and a single run may take any time.
    timeout = trial_timeout or (local.NO_TIMEOUT if built_in or models == 1 else None)
    return local.Workers(backend, workers, python, timeout, environment)


def _engine(setup: TrainingSetup) -> Callable[[Job], FinishedJob]:
    from tfaudit.trials.backends.engine import Engine

    return Engine(setup)


def _default_workers(setup: TrainingSetup, config: DPConfig, models: int) -> int:
    held = setup.x.nbytes + getattr(setup.candidates, "nbytes", 0)
    room = psutil.virtual_memory().available // (_WORKER_BYTES + 3 * held)
    workers = max(min(local.usable_cores(), room, models), 1)
    if setup.build_model is not None:
        from tfaudit.dp.devices import has_gpu

        workers = 1 if has_gpu() else workers
    if setup.trainer is not None:
        return workers
    pays = workers > 1 and models * seconds_per_trial(setup, config) > _WORTH_STARTING_WORKERS
    return workers if pays and local.can_start_workers() else 0


def seconds_per_trial(setup: TrainingSetup, config: DPConfig) -> float:
    """A rough guess at one trial of the engine. A convolution uses each weight many times."""
    uses = sum(weight.size * (100 if weight.ndim > 2 else 1) for weight in setup.weights or [])
    return 0.003 + config.steps * (
        3e-5 + config.batch_size * (setup.x[0].size * 2e-10 + uses * 3e-11)
    )
