"""Jobs on a Ray cluster. Ray places them, and runs again those of a worker that was lost."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfaudit.errors import SettingError, TfauditError, TrainerError
from tfaudit.trials.pools import Setup

_RETRIES = 5
_sessions: dict[str, Callable[[Any], Any]] = {}


def _run_job(session: str, setup: list[Any], environment: dict[str, str], job: Any) -> Any:
    """Sets a Ray worker up once. The data comes from its node's shared object store."""
    import ray

    if session not in _sessions:
        os.environ.update(environment)
        _sessions.clear()
        _sessions[session] = ray.get(setup[0])()
    return _sessions[session](job)


class Cluster:
    """One worker for each GPU if the cluster has any, and else for each core."""

    def __init__(self, setup: Setup, address: str, environment: dict[str, str]) -> None:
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
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0))
        self.size = gpus or max(int(resources.get("CPU", 0)), 1)
        # max_calls=0 keeps a GPU worker, and its compiled program, from job to job.
        options: Any = {
            "num_cpus": 1,
            "num_gpus": min(gpus, 1),
            "max_retries": _RETRIES,
            "max_calls": 0,
        }
        self._task = ray.remote(**options)(_run_job)
        self._arguments = uuid.uuid4().hex, [ray.put(setup)], environment

    def run(self, jobs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        import ray

        jobs = iter(jobs)
        running: dict[Any, Any] = {}
        try:
            while True:
                while len(running) < 2 * self.size and (job := next(jobs, None)) is not None:
                    running[self._task.remote(*self._arguments, job)] = job
                if not running:
                    return
                [finished], _ = ray.wait(list(running))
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


def _require_listener(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    import socket

    host, _, port = address.removeprefix("ray://").rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
        except (OSError, OverflowError) as error:
            raise SettingError(f"No Ray cluster answers at {address}: {error}") from None
