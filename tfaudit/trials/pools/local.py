"""Where jobs run: in this process, or in long-lived worker processes."""

import contextlib
import io
import marshal
import math
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

import cloudpickle
import psutil

from tfaudit.errors import SettingError, TrainerError
from tfaudit.trials.pools import worker

Work = TypeVar("Work")
Answer = TypeVar("Answer", covariant=True)
Setup = Callable[[], Callable[[Work], Answer]]
"""Runs once in each worker, and returns the function that does one job."""

_RESTART_GROWTH = 400e6
NO_TIMEOUT = math.inf
_LONGEST_WAIT = 3600.0  # Of one call: poll(2) refuses to wait for weeks.
_LOG_TAIL = 12_000
_FIRST_TIMEOUT = 3600.0
_LEAST_TIMEOUT = 120.0


class Pool(Protocol[Work, Answer]):
    """Runs jobs somewhere, `size` at a time."""

    @property
    def size(self) -> int: ...

    def run(self, jobs: Iterable[Work]) -> Iterator[tuple[Work, Answer]]:
        """Each job with its result, as they finish. Jobs are taken only as workers fall free."""

    def close(self) -> None: ...


class InProcess(Generic[Work, Answer]):
    """A `Pool` of this process alone."""

    size = 1

    def __init__(self, setup: Setup[Work, Answer]) -> None:
        self._setup = setup
        self._run: Callable[[Work], Answer] | None = None

    def run(self, jobs: Iterable[Work]) -> Iterator[tuple[Work, Answer]]:
        for job in jobs:
            self._run = self._run or self._setup()
            yield job, self._run(job)

    def close(self) -> None:
        self._run = None


def can_start_workers() -> bool:
    """They need process groups, inherited pipes and signals, which Windows lacks."""
    return sys.platform != "win32"


def usable_cores() -> int:
    import joblib

    return int(joblib.cpu_count())  # Knows of affinity masks and container quotas.


def worker_environment(threads: int) -> dict[str, str]:
    """One model on each core beats all cores on one model."""
    names = (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "TF_NUM_INTRAOP_THREADS",
        "TF_NUM_INTEROP_THREADS",
    )
    return {
        **dict.fromkeys(names, str(threads)),
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "KERAS_BACKEND": "tensorflow",
        "PYTHONIOENCODING": "utf-8:backslashreplace",  # As its log is read.
    }


class _Pickler(cloudpickle.Pickler):
    """Sends functions by value, and arrays in a form that any NumPy reads."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # Whole, so that tracebacks keep their file names.
            return marshal.loads, (marshal.dumps(value),)
        reduced = worker.portable_array(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, 5).dump(value)
    except Exception as error:  # Pickling runs users' own __reduce__ methods.
        raise SettingError(
            f"The trainer or the model's builder cannot be sent to a worker process: {error}. "
            "Create such objects inside the function."
        ) from error
    return buffer.getvalue()


def find_interpreter(python: str) -> str:
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise SettingError(f"python: there is no interpreter {python!r}.")
    return os.path.abspath(found)


class _Worker:
    """One process, its two pipes and its log."""

    def __init__(self, python: str, environment: dict[str, str]) -> None:
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = their_requests, their_replies, os.getpid()
        self._process = subprocess.Popen(
            [python, "-u", worker.__file__, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=arguments[:2],
            env={**os.environ, **environment},
            start_new_session=True,  # Its children die with it, and Ctrl-C reaches only us.
        )
        os.close(their_requests)
        os.close(their_replies)
        self._requests, self.replies = open(requests, "wb"), open(replies, "rb")  # noqa: SIM115
        self.ready = False
        self.job: Any = None
        self.busy_since = 0.0
        self._first_memory = 0

    def ask(self, *payloads: bytes) -> None:
        self._log.seek(0)
        self._log.truncate()
        self.busy_since = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `answer` reports a death.
            for payload in payloads:
                worker.send(self._requests, payload)

    def has_grown(self) -> bool:
        """Whether it holds far more memory than after its first job."""
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(self._process.pid).memory_info().rss
            self._first_memory = self._first_memory or memory
            return bool(memory - self._first_memory > _RESTART_GROWTH)
        return False

    def answer(self) -> Any:
        try:
            status, value = worker.receive(self.replies)
        except EOFError:
            code = self._process.wait()
            how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            raise TrainerError(f"The trainer's process died ({how}).{self._output()}") from None
        if status == "refused":
            raise value
        if status == "raised":
            raise TrainerError(f"The trainer raised an error:\n{value.rstrip()}{self._output()}")
        return value

    def hung(self, timeout: float) -> TrainerError:
        self._process.send_signal(signal.SIGUSR1)  # It prints where it is.
        time.sleep(0.5)
        return TrainerError(
            f"The trainer did not finish a trial in {timeout:.0f} s. If it needs longer, raise "
            f"trial_timeout.{self._output()}"
        )

    def _output(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
        text = self._log.read().decode(errors="replace").split("Extension modules: ")[0].strip()
        return f"\nIts last output:\n{text[-_LOG_TAIL // 3 :]}" if text else ""

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for stream in (self._requests, self.replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()


class Workers(Generic[Work, Answer]):
    """Processes that start on first use. One that has grown by 400 MB is replaced.

    Args:
        python: another interpreter. It is given none of this one's import paths.
        timeout: seconds for one job. None allows an hour at first, then 20 times the slowest job.
    """

    def __init__(
        self,
        setup: Setup[Work, Answer],
        size: int,
        python: str | None = None,
        timeout: float | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        if not can_start_workers():
            raise SettingError(
                "A trainer of your own, the checker and workers above 0 need worker processes, "
                "which do not run on Windows. Use WSL, or the built-in engine without workers."
            )
        self.size = size
        self._python = find_interpreter(python) if python else sys.executable
        self._environment = worker_environment(max(usable_cores() // size, 1)) | (environment or {})
        self._setup, self._paths = setup, [] if python else sys.path
        self._timeout, self._slowest = timeout, 0.0
        self._idle: list[_Worker] = []
        self._all: list[_Worker] = []

    def run(self, jobs: Iterable[Work]) -> Iterator[tuple[Work, Answer]]:
        jobs = iter(jobs)
        with selectors.DefaultSelector() as busy:
            try:
                while self._hand_out(jobs, busy):
                    for finished in self._collect(busy):
                        self._hand_out(jobs, busy)  # First, so that no worker waits for the disk.
                        yield finished
            finally:
                for key in list(busy.get_map().values()):
                    self._stop(key.data)

    def _hand_out(self, jobs: Iterator[Work], busy: selectors.BaseSelector) -> bool:
        """Gives every free worker a job. Returns whether any is at work."""
        while len(busy.get_map()) < self.size and (job := next(jobs, None)) is not None:
            if self._idle:
                helper = self._idle.pop()
                helper.ask(_dumps(job))
            else:
                payloads = _dumps(self._paths), _dumps(self._setup)
                helper = _Worker(self._python, self._environment)
                self._all.append(helper)
                helper.ask(*payloads)
            helper.job = job
            busy.register(helper.replies, selectors.EVENT_READ, helper)
        return bool(busy.get_map())

    def _collect(self, busy: selectors.BaseSelector) -> Iterator[tuple[Work, Answer]]:
        oldest = min((key.data for key in busy.get_map().values()), key=lambda w: w.busy_since)
        timeout = self._allowance(oldest)
        left = oldest.busy_since + timeout - time.monotonic()
        ready = busy.select(min(max(left, 0), _LONGEST_WAIT))
        late = time.monotonic() - oldest.busy_since >= timeout
        if late and oldest not in [key.data for key, _ in ready]:
            raise oldest.hung(timeout)
        for key, _ in ready:
            helper = key.data
            result = helper.answer()
            if not helper.ready:
                helper.ready = True
                helper.ask(_dumps(helper.job))
                continue
            busy.unregister(helper.replies)
            self._slowest = max(self._slowest, time.monotonic() - helper.busy_since)
            if helper.has_grown():
                self._stop(helper)
            else:
                self._idle.append(helper)
            yield helper.job, result

    def _allowance(self, helper: _Worker) -> float:
        if self._timeout:  # Importing TensorFlow is not the trainer's time.
            return self._timeout if helper.ready else max(self._timeout, _LEAST_TIMEOUT)
        return max(20 * self._slowest, _LEAST_TIMEOUT) if self._slowest else _FIRST_TIMEOUT

    def _stop(self, helper: _Worker) -> None:
        helper.stop()
        self._all.remove(helper)

    def close(self) -> None:
        for helper in list(self._all):
            self._stop(helper)
        self._idle.clear()
