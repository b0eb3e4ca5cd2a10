"""Gets the trials that an audit asks for: from the store if they are done, else from a pool."""

import collections
import enum
import math
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfaudit.errors import SettingError
from tfaudit.trials.jobs import Arm, Deal, Job, Observation
from tfaudit.trials.pools.local import Pool
from tfaudit.trials.stopping import INTERRUPTED, Stop
from tfaudit.trials.store import Store, Trial

_JOB_SECONDS = 0.5  # Long enough to hide the overhead, short enough to lose little to a crash.
_TRAINER_JOB_SECONDS = 0.05  # Its trials are forfeited in a crash, so few may be under way.
_LARGEST_JOB = 256


class Progress:
    """Hears how an audit is going. This one stays silent."""

    def say(self, text: str) -> None: ...

    def expect(self, models: int) -> None:
        """The whole audit needs about this many models."""

    def advance(self, models: int, *, reused: bool) -> None: ...

    def proven(self, epsilon: float) -> None:
        """The lower bound so far."""

    def close(self) -> None: ...


class Request(NamedTuple):
    """The first `trials` trials of an arm, each reduced, in order, to the numbers that are kept.

    Attributes:
        deal: from a trial's number to the candidates that join it.
        learned: all that `reduce` has learned from the trials so far. It is stored with them.
    """

    arm: Arm
    trials: int
    reduce: Callable[[Observation], np.ndarray]
    deal: Callable[[int], Deal] | None = None
    learned: Callable[[], np.ndarray] | None = None


class Round(NamedTuple):
    """The trials of one number, one for each request.

    Attributes:
        forfeited: whether a user's trainer had to begin one again. How the first attempt was going
            may be why it was cut off, and no check can prove that the second goes the same way.
    """

    trials: list[Trial]
    forfeited: bool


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
        own_trainer: bool = False,
    ) -> None:
        self.store, self.progress = store, progress
        self.models_reused = 0
        self._pool, self._seed, self._recheck = pool, seed, recheck
        self._own_trainer = own_trainer
        self._counted: collections.Counter[str] = collections.Counter()
        self._unchecked: list[tuple[Request, int, np.ndarray]] = []
        self._trial_seconds = math.inf
        self._busy_until = 0.0

    @property
    def models_used(self) -> int:
        return self._counted.total()

    @property
    def workers(self) -> int:
        return self._pool.size

    def retire_workers(self) -> None:
        """A trainer may keep what it compiled for a config that no later trial has."""
        if self._own_trainer:
            self._pool.close()

    def trials_so_far(self) -> dict[str, list[Trial]]:
        """All that were observed, by the name of their arm."""
        return {arm: list(self.store.trials(arm, n).values()) for arm, n in self._counted.items()}

    def rng(self, name: str, trial: int) -> np.random.Generator:
        """For what the auditor draws. It shares nothing with the trial's own randomness."""
        return np.random.default_rng([257, *self._entropy(name), 257, trial])

    def observe(self, requests: Sequence[Request], deadline: float = math.inf) -> list[np.ndarray]:
        """One matrix for each request, with a row for each trial. All ask for equally many."""
        rounds = list(self.rounds(requests, Stop(deadline)))
        if len(rounds) < requests[0].trials:
            raise OutOfTimeError
        columns = zip(*(trials for trials, _ in rounds), strict=True)
        return [np.stack([trial.numbers for trial in column]) for column in columns]

    def rounds(self, requests: Sequence[Request], stop: Stop) -> Iterator[Round]:
        """In the order of their numbers, whichever finish first, and only once they are stored."""
        by_arm = {request.arm.name: request for request in requests}
        done, missing = self._take_stored(by_arm)
        forfeited, at = self._forfeited(missing), 0
        arriving = self._train(by_arm, missing, stop)
        try:
            while True:
                while all(at in trials for trials in done.values()):
                    yield Round([done[r.arm.name][at] for r in requests], at in forfeited)
                    at += 1
                if not (arrived := next(arriving, None)):
                    return
                done[arrived[0]].update(arrived[1])
        finally:
            arriving.close()

    def _train(
        self, requests: dict[str, Request], missing: dict[str, list[int]], stop: Stop
    ) -> Generator[tuple[str, dict[int, Trial]], None, None]:
        """Reduces and stores each arm's trials in order."""
        awaited = {name: collections.deque(numbers) for name, numbers in missing.items()}
        early: dict[tuple[str, int], Observation] = {}
        for job, finished in self._pool.run(self._jobs(requests, missing, stop)):
            name, now = job.arm.name, time.perf_counter()
            # Workers overlap, so add only the wall-clock time that no other job has claimed.
            seconds, self._busy_until = min(finished.seconds, now - self._busy_until), now
            early |= {(name, n): o for n, o in zip(job.trials, finished.observations, strict=True)}
            request, queue, trials = requests[name], awaited[name], {}
            while queue and (seen := early.pop((name, queue[0]), None)):
                trials[queue.popleft()] = Trial(request.reduce(seen), seen.digest)
            learned = request.learned() if request.learned and trials else None
            self.store.add(name, trials, seconds, learned)
            if self._trial_seconds == math.inf:
                self.store.set_note("device", finished.device)
            self._trial_seconds = finished.seconds / len(job.trials)
            self._counted[name] += len(trials)
            self.progress.advance(len(trials), reused=False)
            yield name, trials

    def _take_stored(
        self, requests: dict[str, Request]
    ) -> tuple[dict[str, dict[int, Trial]], dict[str, list[int]]]:
        """The trials that are done, and the numbers of those that are missing."""
        stored, missing = {}, {}
        for name, request in requests.items():
            self.store.require_same_arm(name, _checksum(request.arm))
            done = stored[name] = self.store.trials(name, request.trials)
            missing[name] = [trial for trial in range(request.trials) if trial not in done]
            reused = max(len(done) - self._counted[name], 0)
            self._counted[name] += reused
            self.models_reused += reused
            self.progress.advance(reused, reused=True)
            if reused and not request.learned:
                self._unchecked.append((request, min(done), done[min(done)].numbers))
        adding = self._recheck is Recheck.BEFORE_ADDING and any(missing.values())
        if self._unchecked and (adding or self._recheck is Recheck.ALWAYS):
            self._require_same_code(*self._unchecked[0])
            self._unchecked.clear()
        return stored, missing

    def _forfeited(self, missing: dict[str, list[int]]) -> set[int]:
        forfeited = set()
        for name, numbers in missing.items():
            begun = self.store.note(f"begun {name}", 0)
            earlier = self.store.note(f"forfeited {name}", [])
            if cut_off := [number for number in numbers[:begun] if number < begun]:
                self.store.set_note(f"forfeited {name}", earlier + cut_off)
            forfeited |= {*earlier, *cut_off}
        return forfeited

    def _jobs(
        self, requests: dict[str, Request], missing: dict[str, list[int]], stop: Stop
    ) -> Iterator[Job]:
        """From the arm with the most trials left, so that sides keep pace."""
        left = {name: collections.deque(numbers) for name, numbers in missing.items()}
        while any(left.values()) and not stop.is_due():
            name = max(left, key=lambda arm: len(left[arm]))
            size = min(
                (_TRAINER_JOB_SECONDS if self._own_trainer else _JOB_SECONDS)
                / max(self._trial_seconds, 1e-6),
                sum(map(len, left.values())) / self._pool.size,
                len(left[name]),
                self.models_used / 4,  # Little is trained in vain if the audit stops early.
                _LARGEST_JOB,
            )
            size = 2 ** int(math.log2(max(size, 1)))  # A GPU stacks models in powers of two.
            trials = [left[name].popleft() for _ in range(size)]
            if self._own_trainer and trials[-1] >= self.store.note(f"begun {name}", 0):
                self.store.set_note(f"begun {name}", trials[-1] + 1)
            yield self._job(requests[name], trials)
        if stop.reason == INTERRUPTED:
            self.progress.say("Finishing the models in training. Another Ctrl-C stops at once.")

    def _entropy(self, name: str) -> tuple[int, ...]:
        # With the seed alone, anyone could draw the noise again, and solve the scores for the
        # poison. So the records' secret goes in too.
        return self._seed, *name.encode(), 256, *self.store.secret

    def _job(self, request: Request, trials: list[int]) -> Job:
        deals = tuple(map(request.deal, trials)) if request.deal else ()
        return Job(request.arm, self._entropy(request.arm.name), tuple(trials), deals)

    def _require_same_code(self, request: Request, trial: int, stored: np.ndarray) -> None:
        """Trains a stored trial again. Code that has not changed gives the same numbers."""

        def again() -> np.ndarray:
            [(_, finished)] = self._pool.run([self._job(request, [trial])])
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
