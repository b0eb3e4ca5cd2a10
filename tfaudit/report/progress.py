"""A progress bar with the time left."""

import sys

from tqdm import auto

from tfaudit.trials.runner import Progress


class Bar(Progress):
    """Shows the models that are done, and what the audit says on the way."""

    def __init__(self) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._interval = 0.2 if watched else 15  # A log file needs few updates.
        self._bar: auto.tqdm | None = None
        self._done = 0

    def say(self, text: str) -> None:
        auto.tqdm.write(text, file=sys.stderr)

    def expect(self, models: int) -> None:
        if self._bar is None:
            layout = "{l_bar}{bar}| {n}/{total} models, {rate_noinv_fmt}, {remaining} left"
            options = {"bar_format": layout, "mininterval": self._interval, "maxinterval": 15}
            self._bar = auto.tqdm(
                None, "Training", models, unit="", initial=self._done, smoothing=0.1, **options
            )
        self._bar.total = max(models, self._done)

    def advance(self, models: int, *, reused: bool) -> None:
        self._done += models
        if self._bar is not None and models:
            self._bar.total = max(self._bar.total, self._done)
            if reused:  # They say nothing of the pace.
                self._bar.n, self._bar.last_print_n = self._done, self._bar.last_print_n + models
                self._bar.initial += models
            else:
                self._bar.update(models)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
