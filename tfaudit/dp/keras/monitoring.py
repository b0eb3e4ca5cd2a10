"""The metrics that `fit` shows its callbacks, and which of those callbacks steer by them."""

import dataclasses
from typing import Any

import keras


@dataclasses.dataclass(frozen=True)
class Monitor:
    """Metrics have no noise. A callback that acts on them makes training depend on their data.

    Attributes:
        training_data: None unless its metrics were asked for.
        frequency: Keras's `validation_freq`.
        options: for `evaluate` on the validation data.
    """

    model: keras.Model
    callbacks: keras.callbacks.CallbackList
    training_data: Any
    validation_data: Any
    frequency: int | list[int]
    options: dict[str, Any]

    def begin(self) -> None:
        self.callbacks.on_train_begin()
        loggers = [c for c in self.callbacks.callbacks if isinstance(c, keras.callbacks.CSVLogger)]
        if loggers and self.validation_data is not None and self.frequency != 1:
            # It takes its columns from the first epoch, and expects training metrics there.
            names = list(self._evaluate(self.validation_data, **{**self.options, "steps": 1}))
            own = names if self.training_data is not None else []
            for logger in loggers:
                logger.keys = sorted(["epsilon", *own, *(f"val_{name}" for name in names)])

    def metrics(self, epoch: int) -> dict[str, Any]:
        logs, frequency = dict[str, Any](), self.frequency
        if self.training_data is not None:
            logs |= self._evaluate(self.training_data, batch_size=self.options["batch_size"])
        due = epoch + 1 in frequency if isinstance(frequency, list) else not (epoch + 1) % frequency
        if self.validation_data is not None and due:
            found = self._evaluate(self.validation_data, callbacks=self.callbacks, **self.options)
            logs |= {f"val_{name}": value for name, value in found.items()}
        return logs

    def steering(self, *, stopped: bool = False) -> str:
        """What steers training by the metrics, in words; empty if nothing does."""
        sources = {"training": self.training_data, "validation": self.validation_data}
        shown = [name for name, data in sources.items() if data is not None]
        watching = [
            f"{type(callback).__name__} on {callback.monitor}"
            for callback in self.callbacks.callbacks
            if getattr(callback, "monitor", "epsilon") != "epsilon"
            and getattr(callback, "save_best_only", True)
        ]
        if stopped and not watching:
            watching = [f"a callback that saw {' and '.join(shown)} metrics, and stopped it"]
        return " and ".join(watching) if shown else ""

    def _evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        found = self.model.evaluate(
            x, y, sample_weight=sample_weight, verbose=0, return_dict=True, **options
        )
        self.model.reset_metrics()  # Their state would be saved with the model.
        return dict(found)
