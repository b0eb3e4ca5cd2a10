"""Gets the trials that an audit asks for: from the store if they are done, else from a pool."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfaudit.trials.jobs import Arm, Job, Observation
from tfaudit.trials.pools import Pool
from tfaudit.trials.store import Store

_JOB_SECONDS = 0.5  # Long enough to hide the overhead, short enough to lose little to a crash.
_LARGEST_JOB = 256


class Progress:
    """Hears how an audit is going. This one stays silent."""

    def say(self, text: str) -> None: ...

    def expect(self, models: int) -> None:
        """The whole audit needs about this many models."""

    def advance(self, models: int, *, reused: bool) -> None: ...

    def close(self) -> None: ...


class Request(NamedTuple):
    """The first `trials` trials of an arm, each reduced to the numbers that are kept."""

    arm: Arm
    trials: int
    reduce: Callable[[Observation], np.ndarray]


class OutOfTimeError(Exception):
    """The deadline passed before all the trials were done."""


class Lab:
    def __init__(self, pool: Pool, store: Store, seed: int, progress: Progress) -> None:
        self.store, self.progress = store, progress
        self._pool, self._seed = pool, seed
        self._counted: dict[str, int] = {}
        self._trial_seconds = math.inf
        self._busy_until = 0.0

    @property
    def models_used(self) -> int:
        return sum(self._counted.values())

    def observe(self, requests: Sequence[Request], deadline: float = math.inf) -> list[np.ndarray]:
        """One matrix for each request, with a row for each trial in order."""
        by_arm = {request.arm.name: request for request in sorted(requests, key=lambda r: r.trials)}
        missing = {}
        for name, request in by_arm.items():
            self.store.require_same_arm(name, _checksum(request.arm))
            done = self.store.trials(name, request.trials)
            missing[name] = [trial for trial in range(request.trials) if trial not in done]
            self.progress.advance(max(len(done) - self._counted.get(name, 0), 0), reused=True)
            self._counted[name] = max(len(done), self._counted.get(name, 0))

        for job, finished in self._pool.run(self._jobs(by_arm, missing, deadline)):
            name, now = job.arm.name, time.perf_counter()
            # Workers overlap, so add only the wall-clock time that no other job has claimed.
            seconds, self._busy_until = min(finished.seconds, now - self._busy_until), now
            rows = [by_arm[name].reduce(observation) for observation in finished.observations]
            self.store.add(name, job.trials, rows, seconds)
            if self._trial_seconds == math.inf:
                self.store.set_note("device", finished.device)
            self._trial_seconds = finished.seconds / len(rows)
            self._counted[name] += len(rows)
            self.progress.advance(len(rows), reused=False)
        if any(missing.values()):
            raise OutOfTimeError
        return [np.stack(list(self.store.trials(r.arm.name, r.trials).values())) for r in requests]

    def _jobs(
        self, requests: dict[str, Request], missing: dict[str, list[int]], deadline: float
    ) -> Iterator[Job]:
        """Takes trials out of `missing`, from the arm with the most left, so sides keep pace."""
        while any(missing.values()) and time.monotonic() < deadline:
            name = max(missing, key=lambda arm: len(missing[arm]))
            fair_share = sum(map(len, missing.values())) / self._pool.size
            size = min(_JOB_SECONDS / max(self._trial_seconds, 1e-6), fair_share, _LARGEST_JOB)
            size = 2 ** int(math.log2(max(size, 1)))  # A GPU stacks models in powers of two.
            trials, missing[name] = missing[name][:size], missing[name][size:]
            yield Job(requests[name].arm, (self._seed, *name.encode(), 256), tuple(trials))


def _checksum(arm: Arm) -> float:
    """A projection of all that the arm holds, on which rounding has little effect."""
    arrays = [*arm.change[1:], arm.probe.queries, *(arm.start.trainable or [])]
    exact = [arm.change.slots, arm.probe.coordinates, arm.pushes]
    total = sum(
        zlib.crc32(part.astype(np.int64).tobytes()) % 97 for part in exact if part is not None
    )
    for array in arrays:
        values = np.nan_to_num(np.ravel(array).astype(float))
        total += values @ np.cos(np.arange(values.size)) / (np.linalg.norm(values) or 1)
    return float(total)
