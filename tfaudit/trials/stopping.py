"""Why an audit ends before its last trial. Models in training are finished first, so that how
long one takes has no say in whether it counts."""

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

REFUTED, OUT_OF_TIME, INTERRUPTED = "refuted", "out of time", "interrupted"


@dataclasses.dataclass
class Stop:
    """Once there is a `reason`, no more trials start. `deadline` is on the monotonic clock."""

    deadline: float = math.inf
    reason: str = ""

    def is_due(self) -> bool:
        if not self.reason and time.monotonic() >= self.deadline:
            self.reason = OUT_OF_TIME
        return bool(self.reason)

    @contextlib.contextmanager
    def on_interrupt(self, is_worth_waiting: Callable[[], bool]) -> Iterator[None]:
        """A first Ctrl-C becomes the reason. A second one interrupts as usual."""

        presses = itertools.count()

        def handle(*_: object) -> None:
            if next(presses) or not is_worth_waiting():
                raise KeyboardInterrupt
            self.reason = self.reason or INTERRUPTED

        ours = [
            number
            for number in (signal.SIGINT, signal.SIGTERM)
            if signal.getsignal(number) is signal.default_int_handler
            and threading.current_thread() is threading.main_thread()
        ]
        for number in ours:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, signal.default_int_handler)
