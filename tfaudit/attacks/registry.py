"""The attacks, by name."""

from collections.abc import Mapping

_ATTACK_CLASSES = {
    "clipbkd": "ClipBKD",
    "backdoor": "Backdoor",
    "canaries": "InputCanaries",
    "gradient_canaries": "GradientCanaries",
    "membership": "Membership",
}


def python_call(settings: Mapping[str, object]) -> str:
    """The code that makes the attack of an audit with these settings."""
    options = ("tune", "count", "label", "trigger_size", "valid_range")
    given = ", ".join(f"{o}={settings[o]!r}" for o in options if settings.get(o) is not None)
    name = _ATTACK_CLASSES.get(str(settings["attack"]))
    return f"tfaudit.{name}({given})" if name else "your_poison"
