"""A progress bar with the time left, and the bound as it rises."""

import math
import sys

from tqdm import auto

from tfaudit.report.document import number
from tfaudit.trials.runner import Progress

_WITH_AN_END = "{l_bar}{bar}| {n}/{total} models, {rate_noinv_fmt}, {remaining} left{postfix}"
_OPEN_ENDED = "{desc}: {n} models in {elapsed}{postfix}"


class Bar(Progress):
    """Shows the models that are done, and what the audit says on the way. Past the count that was
    expected, as under a time budget, it only counts."""

    def __init__(self) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._interval = 0.2 if watched else 15  # A log file needs few updates.
        self._bar: auto.tqdm | None = None
        self._done = self._expected = 0
        self._epsilon = 0.0

    def say(self, text: str) -> None:
        auto.tqdm.write(text, file=sys.stderr)

    @property
    def _layout(self) -> str:
        return _WITH_AN_END if self._done < self._expected else _OPEN_ENDED

    def expect(self, models: int) -> None:
        self._expected = models
        if self._bar is None:
            options = {"bar_format": self._layout, "mininterval": self._interval, "maxinterval": 15}
            self._bar = auto.tqdm(
                None, "Training", models, unit="", initial=self._done, smoothing=0.1, **options
            )
        self.advance(0, reused=True)

    def advance(self, models: int, *, reused: bool) -> None:
        self._done += models
        if self._bar is None:
            return
        self._bar.total, self._bar.bar_format = max(self._expected, self._done), self._layout
        if reused:  # They say nothing of the pace.
            self._bar.n, self._bar.last_print_n = self._done, self._bar.last_print_n + models
            self._bar.initial += models
        elif models:
            self._bar.update(models)

    def proven(self, epsilon: float) -> None:
        if self._bar is not None and epsilon != self._epsilon:
            self._epsilon = epsilon
            self._bar.set_postfix_str(f"ε ≥ {number(epsilon, math.floor)}", refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.bar_format = _OPEN_ENDED  # One that stopped early has no time left.
            self._bar.close()
