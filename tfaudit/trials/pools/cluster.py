"""Jobs on a Ray cluster. Ray places them, and runs again those of a worker that was lost."""

import contextlib
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

import psutil

from tfaudit.errors import SettingError, TfauditError, TrainerError
from tfaudit.trials.pools.local import Answer, Setup, Work

_RETRIES = 5
_MEASURE_SECONDS = 1.0
_sessions: dict[str, Callable[[Any], Any]] = {}


def _run_job(session: str, setup: list[Any], environment: dict[str, str], job: Any) -> Any:
    """Sets a Ray worker up once. The data comes from its node's shared object store."""
    import ray

    if session not in _sessions:
        os.environ.update(environment)
        _sessions.clear()
        _sessions[session] = ray.get(setup[0])()
    return _sessions[session](job)


class Cluster(Generic[Work, Answer]):
    """One worker for each GPU if the cluster has any, and else for each core."""

    def __init__(
        self, setup: Setup[Work, Answer], address: str, environment: dict[str, str]
    ) -> None:
        try:
            import ray
        except ImportError:
            raise SettingError(
                'ray_address needs Ray: pip install ".[ray]" in the checkout.'
            ) from None

        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _require_listener(address)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise SettingError(f"Cannot join the Ray cluster at {address}: {error}") from None
        else:
            _require_same_cluster(address, ray.get_runtime_context().gcs_address)
        # max_calls=0 keeps a GPU worker, and its compiled program, from job to job.
        options: Any = {"num_cpus": 1, "max_retries": _RETRIES, "max_calls": 0}
        self._task = ray.remote(**options)(_run_job)
        self._arguments = uuid.uuid4().hex, [ray.put(setup)], environment
        self._measure()

    def _measure(self) -> None:
        """A cluster grows and shrinks while an audit runs."""
        import ray

        resources = ray.cluster_resources()
        self._gpus = int(resources.get("GPU", 0))
        self.size = self._gpus or max(int(resources.get("CPU", 0)), 1)
        self._measured = time.monotonic()

    def run(self, jobs: Iterable[Work]) -> Iterator[tuple[Work, Answer]]:
        import ray

        jobs = iter(jobs)
        running: dict[ray.ObjectRef[Answer], Work] = {}
        try:
            while True:
                if time.monotonic() - self._measured >= _MEASURE_SECONDS:
                    self._measure()
                task = self._task.options(num_gpus=min(self._gpus, 1))
                while len(running) < 2 * self.size and (job := next(jobs, None)) is not None:
                    running[task.remote(*self._arguments, job)] = job
                if not running:
                    return
                for finished in ray.wait(list(running), timeout=_MEASURE_SECONDS)[0]:
                    yield running.pop(finished), ray.get(finished)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, TfauditError):
                raise cause from None
            raise TrainerError(f"A trial failed on the Ray cluster:\n{error}") from None
        finally:
            for reference in running:
                ray.cancel(reference, force=True)

    def close(self) -> None:
        import ray

        if self._connected_here:
            ray.shutdown()


def _require_same_cluster(address: str, joined: str) -> None:
    """A process joins one cluster. The records must not go to another than the one named."""
    if address not in ("auto", joined) and _endpoint(address) != _endpoint(joined):
        raise SettingError(
            f"ray_address is {address}, but this process has joined the Ray cluster at {joined}. "
            'Pass ray_address="auto" to train there, or call ray.shutdown() first.'
        )


def _endpoint(address: str) -> tuple[str, str]:
    """One spelling for each host. Ray replaces localhost by an address of this machine."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, UnicodeError):
        host = host if "://" in host else socket.gethostbyname(host)
    own = {found.address for card in psutil.net_if_addrs().values() for found in card}
    return "localhost" if host in own else host, port


def _require_listener(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
        except (OSError, OverflowError) as error:
            raise SettingError(f"No Ray cluster answers at {address}: {error}") from None
