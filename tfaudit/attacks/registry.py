"""The attacks by name: those in `builtin/`, and any other as FILE.py:CLASS."""

import ast
import importlib
import inspect
import pkgutil
from collections.abc import Mapping

from tfaudit.attacks import builtin
from tfaudit.attacks.base import Attack
from tfaudit.errors import SettingError, require_choice
from tfaudit.trials.functions import FileFunction, explained

ATTACKS: dict[str, type[Attack]] = {
    kind.name: kind
    for file in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    for name, kind in inspect.getmembers(importlib.import_module(file.name), inspect.isclass)
    if issubclass(kind, Attack) and kind.__module__ == file.name and not name.startswith("_")
}


def resolve_attack(attack: Attack | str, **offered: object) -> Attack:
    """From an attack, its name or FILE.py:CLASS. It takes those offered options that it has."""
    if isinstance(attack, Attack):
        return attack
    if not isinstance(attack, str):
        raise SettingError(f"poison must be an attack such as tfaudit.ClipBKD(), not {attack!r}.")
    if ":" not in attack:
        require_choice("attack", attack, [*ATTACKS, "FILE.py:CLASS"])
    with explained(f"The attack {attack} cannot be made"):
        kind = ATTACKS.get(attack) or FileFunction.parse(attack).load()
        if not (isinstance(kind, type) and issubclass(kind, Attack)):
            raise SettingError(f"{attack} must be a subclass of tfaudit.Attack.")
        return kind(**{key: offered[key] for key in offered.keys() & kind.defaults()})


def is_built_in(attack: Attack) -> bool:
    return type(attack) in ATTACKS.values()


def call_of(attack: Attack) -> str:
    """The code that makes an attack from outside. What is no literal is left as a variable."""

    def written(key: str, value: object) -> str:
        try:
            return f"{key}={ast.literal_eval(repr(value))!r}"
        except (ValueError, SyntaxError):
            return f"{key}={key}"

    given = (written(*option) for option in attack.options().items())
    return f"{type(attack).__name__}({', '.join(given)})"


def python_call(settings: Mapping[str, object]) -> str:
    """The code that makes the attack of an audit with these settings."""
    if settings.get("attack_call"):
        return str(settings["attack_call"])
    if not (kind := ATTACKS.get(str(settings["attack"]))):
        return "your_poison"
    given = (f"{key}={settings[key]!r}" for key in kind.defaults() if settings.get(key) is not None)
    return f"tfaudit.{kind.__name__}({', '.join(given)})"
