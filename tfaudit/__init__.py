"""How private is my DP-SGD, really? Train Keras models privately, and audit any trainer."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tfaudit.api import audit, audit_scores, check_trainer, sweep
    from tfaudit.attacks.backdoor import Backdoor
    from tfaudit.attacks.canaries import GradientCanaries, InputCanaries, Membership
    from tfaudit.attacks.clipbkd import ClipBKD
    from tfaudit.attacks.custom import Poison
    from tfaudit.attacks.pretraining import pretrained_layers
    from tfaudit.bounds.lower import epsilon_lower_bound
    from tfaudit.bounds.one_run import one_run_bounds
    from tfaudit.data.loading import load_data
    from tfaudit.dp.gradients.forms import Explicit, Lookups, OuterProducts
    from tfaudit.dp.gradients.rules import clipping_rule
    from tfaudit.dp.keras.model import make_private
    from tfaudit.dp.keras.optimizer import DPOptimizer, private_step
    from tfaudit.errors import SettingError, StorageError, TfauditError, TrainerError
    from tfaudit.mechanism.accounting import calibrate_noise, epsilon_upper_bound
    from tfaudit.mechanism.batches import draw_batches
    from tfaudit.mechanism.config import DPConfig
    from tfaudit.models import model_builder
    from tfaudit.report.results import load_result

# Names load on first use, so that `import tfaudit` is quick and leaves TensorFlow alone.
_HOMES = {
    "api": "audit audit_scores check_trainer sweep",
    "bounds.lower": "epsilon_lower_bound",
    "bounds.one_run": "one_run_bounds",
    "mechanism.accounting": "calibrate_noise epsilon_upper_bound",
    "mechanism.config": "DPConfig",
    "data.loading": "load_data",
    "dp.gradients.forms": "Explicit Lookups OuterProducts",
    "dp.keras.model": "make_private",
    "dp.keras.optimizer": "DPOptimizer private_step",
    "dp.gradients.rules": "clipping_rule",
    "mechanism.batches": "draw_batches",
    "errors": "SettingError StorageError TfauditError TrainerError",
    "models": "model_builder",
    "attacks.backdoor": "Backdoor",
    "attacks.canaries": "GradientCanaries InputCanaries Membership",
    "attacks.clipbkd": "ClipBKD",
    "attacks.custom": "Poison",
    "attacks.pretraining": "pretrained_layers",
    "report.results": "load_result",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tfaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfaudit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
