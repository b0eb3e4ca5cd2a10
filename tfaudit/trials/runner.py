"""Gets the trials that an audit asks for: from the store if they are done, else from a pool."""

import enum
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfaudit.errors import SettingError
from tfaudit.trials.jobs import Arm, Job, Observation
from tfaudit.trials.pools.local import Pool
from tfaudit.trials.store import Store, Trial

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


class Recheck(enum.Enum):
    """When a stored trial must be trained again, to see that the code still gives it."""

    NEVER = enum.auto()
    BEFORE_ADDING = enum.auto()
    ALWAYS = enum.auto()


class TrialRunner:
    """Runs trials, keeps them in the store, and counts those that an audit rests on."""

    def __init__(
        self,
        pool: Pool,
        store: Store,
        seed: int,
        progress: Progress,
        recheck: Recheck = Recheck.NEVER,
    ) -> None:
        self.store, self.progress = store, progress
        self.models_reused = 0
        self._pool, self._seed, self._recheck = pool, seed, recheck
        self._counted: dict[str, int] = {}
        self._unchecked: list[tuple[Request, int, np.ndarray]] = []
        self._trial_seconds = math.inf
        self._busy_until = 0.0

    @property
    def models_used(self) -> int:
        return sum(self._counted.values())

    @property
    def workers(self) -> int:
        return self._pool.size

    def trials_so_far(self) -> dict[str, list[Trial]]:
        """All that were observed, by the name of their arm."""
        return {arm: list(self.store.trials(arm, n).values()) for arm, n in self._counted.items()}

    def observe(self, requests: Sequence[Request], deadline: float = math.inf) -> list[np.ndarray]:
        """One matrix for each request, with a row for each trial in order."""
        by_arm = {request.arm.name: request for request in sorted(requests, key=lambda r: r.trials)}
        missing = self._take_stored(by_arm)
        for job, finished in self._pool.run(self._jobs(by_arm, missing, deadline)):
            name, now = job.arm.name, time.perf_counter()
            # Workers overlap, so add only the wall-clock time that no other job has claimed.
            seconds, self._busy_until = min(finished.seconds, now - self._busy_until), now
            trials = {
                trial: Trial(by_arm[name].reduce(seen), seen.digest)
                for trial, seen in zip(job.trials, finished.observations, strict=True)
            }
            self.store.add(name, trials, seconds)
            if self._trial_seconds == math.inf:
                self.store.set_note("device", finished.device)
            self._trial_seconds = finished.seconds / len(trials)
            self._counted[name] += len(trials)
            self.progress.advance(len(trials), reused=False)
        if any(missing.values()):
            raise OutOfTimeError
        done = (self.store.trials(r.arm.name, r.trials).values() for r in requests)
        return [np.stack([trial.numbers for trial in trials]) for trials in done]

    def _take_stored(self, requests: dict[str, Request]) -> dict[str, list[int]]:
        """Counts the trials that are done, and returns those that are missing."""
        missing = {}
        for name, request in requests.items():
            self.store.require_same_arm(name, _checksum(request.arm))
            done = self.store.trials(name, request.trials)
            missing[name] = [trial for trial in range(request.trials) if trial not in done]
            reused = max(len(done) - self._counted.get(name, 0), 0)
            self._counted[name] = self._counted.get(name, 0) + reused
            self.models_reused += reused
            self.progress.advance(reused, reused=True)
            if reused:
                self._unchecked.append((request, min(done), done[min(done)].numbers))
        adding = self._recheck is Recheck.BEFORE_ADDING and any(missing.values())
        if self._unchecked and (adding or self._recheck is Recheck.ALWAYS):
            self._require_same_code(*self._unchecked[0])
            self._unchecked.clear()
        return missing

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
            yield self._job(requests[name].arm, trials)

    def _job(self, arm: Arm, trials: list[int]) -> Job:
        # With the seed alone, anyone could draw the noise again, and solve the scores for the
        # poison. So the records' secret goes in too.
        return Job(arm, (self._seed, *arm.name.encode(), 256, *self.store.secret), tuple(trials))

    def _require_same_code(self, request: Request, trial: int, stored: np.ndarray) -> None:
        """Trains a stored trial again. Code that has not changed gives the same numbers."""

        def again() -> np.ndarray:
            [(_, finished)] = self._pool.run([self._job(request.arm, [trial])])
            return request.reduce(finished.observations[0])

        now = again()
        if _same(now, stored):
            return
        if _same(now, again()):
            raise SettingError(
                f"{self.store.folder} holds trials of other code: your trainer, model or poison "
                "now gives another result from the same seed. --noreuse (reuse=False) sets them "
                "aside and starts anew."
            )
        self._recheck = Recheck.NEVER
        self.progress.say(
            "Your code's randomness does not follow the seed, so it could not be checked against "
            "those trials. If it has changed since, start anew with --noreuse (reuse=False)."
        )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """But for rounding, which differs from machine to machine."""
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True)


def _checksum(arm: Arm) -> float:
    """A projection of all that the arm holds, on which rounding has little effect."""
    labels = (arm.change.y + 1) * ~arm.change.absent - 1  # As stored checksums have them.
    arrays = [arm.change.x, labels, arm.query.queries, *(arm.start.trainable or [])]
    exact = [arm.change.slots, arm.query.coordinates, arm.pushes]
    total = sum(
        zlib.crc32(part.astype(np.int64).tobytes()) % 97 for part in exact if part is not None
    )
    for array in arrays:
        values = np.nan_to_num(np.ravel(array).astype(float))
        total += values @ np.cos(np.arange(values.size)) / (np.linalg.norm(values) or 1)
    return float(total)
