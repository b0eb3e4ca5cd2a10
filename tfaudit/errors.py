"""The errors that tfaudit raises on purpose. Their messages are written for users."""

import math
import numbers
from collections.abc import Collection
from typing import Any


class TfauditError(Exception):
    """Base class. The commands print these without a traceback."""


class SettingError(TfauditError, ValueError):
    """A setting, a model or a data set cannot be used."""

    ag_pass_through = True  # Inside a tf.function, autograph would turn it into another class.


class TrainerError(TfauditError, RuntimeError):
    """A user's trainer raised, hung, died or returned something unusable."""


class StorageError(TfauditError, OSError):
    """The output folder cannot be read or written."""


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise SettingError(f"{name} must be a whole number {span}, not {value!r}.")


def require_number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> None:
    """Requires 0 < value < below; `zero` admits 0 too."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (0 < value < below or (zero and value == 0)):
        span = "at least 0" if zero else "above 0"
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise SettingError(f"{name} must be a number {span} and {limit}, not {value!r}.")
