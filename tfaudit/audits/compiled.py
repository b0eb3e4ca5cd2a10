"""How a model was compiled, where an audit trains it otherwise."""

import json
import zipfile
from typing import Any

from tfaudit.mechanism.config import DPConfig

_CROSS_ENTROPIES = {
    *("sparsecategoricalcrossentropy", "categoricalcrossentropy", "binarycrossentropy", "bce"),
}
# An optimizer or a loss with none of these set is the plain one.
_OPTIONS = (
    *("momentum", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue", "use_ema"),
    *("gradient_accumulation_steps", "label_smoothing", "ignore_class"),
)


def not_used(model: Any, file: str | None, config: DPConfig, own_trainer: bool) -> dict[str, str]:
    """The model's "optimizer" and "loss" in words, each only if the audit uses another.

    Args:
        file: the .keras file that the model came from, which is loaded without them.
        own_trainer: whether a user's trainer trains. The optimizer is then its business.
    """
    compiled = {key: getattr(model, key, None) for key in ("optimizer", "loss")}
    if file:
        with zipfile.ZipFile(file) as archive:
            compiled = json.loads(archive.read("config.json")).get("compile_config") or {}
    found = {}
    if compiled.get("optimizer") and not own_trainer:
        name, options = _parts(compiled["optimizer"])
        while inner := options.get("inner_optimizer") or options.get("optimizer"):
            name, options = _parts(inner)  # Of a DPOptimizer, or one that scales the loss.
        rate = options.get("learning_rate")
        pace = f"rate {rate:.6g}" if isinstance(rate, float) else "a schedule" if rate else ""
        optimizer = _in_words(name, options, pace)
        if optimizer != f"SGD (rate {config.learning_rate:.6g})":
            found["optimizer"] = optimizer
    if compiled.get("loss"):
        loss = _in_words(*_parts(compiled["loss"]))
        if loss.lower().replace("_", "") not in _CROSS_ENTROPIES:
            found["loss"] = loss
    return found


def sentence(unused: dict[str, str], learning_rate: float) -> str:
    used = {"optimizer": f"plain SGD at rate {learning_rate:g}", "loss": "cross-entropy"}
    return (
        f"The model was compiled with {' and '.join(unused.values())}, but is audited with "
        f"{' and '.join(used[key] for key in unused)}."
    )


def _parts(thing: Any) -> tuple[str, dict[str, Any]]:
    """The name and the options of an optimizer or a loss: itself, its name, or as it is saved."""
    if isinstance(thing, dict) and "class_name" in thing:
        config = thing["config"]
        return (thing["class_name"], config) if isinstance(config, dict) else (str(config), {})
    if isinstance(thing, (list, tuple, dict)):  # One for each output, of which there is one.
        return _parts(next(iter(thing.values() if isinstance(thing, dict) else thing)))
    if isinstance(thing, str):
        return thing, {}
    name = getattr(thing, "__name__", type(thing).__name__)
    return name, thing.get_config() if hasattr(thing, "get_config") else {}


def _in_words(name: str, options: dict[str, Any], *more: str) -> str:
    set_options = (f"{key}={options[key]}" for key in _OPTIONS if options.get(key))
    details = ", ".join(filter(None, (*more, *set_options)))
    return f"{name} ({details})" if details else name
