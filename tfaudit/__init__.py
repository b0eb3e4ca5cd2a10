"""How private is my DP-SGD, really? Train Keras models privately, and audit any trainer."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tfaudit.api import audit, audit_scores, check_trainer, sweep
    from tfaudit.bounds.lower import epsilon_lower_bound
    from tfaudit.bounds.one_run import one_run_bounds
    from tfaudit.bounds.upper import calibrate_noise, epsilon_upper_bound
    from tfaudit.config import DPConfig
    from tfaudit.data.loading import load_data
    from tfaudit.dp.forms import Explicit, Lookups, OuterProducts
    from tfaudit.dp.model import make_private
    from tfaudit.dp.optimizer import DPOptimizer, private_step
    from tfaudit.dp.rules import clipping_rule
    from tfaudit.dp.sampling import draw_batches
    from tfaudit.errors import SettingError, StorageError, TfauditError, TrainerError
    from tfaudit.models import model_builder
    from tfaudit.poisons.backdoor import Backdoor
    from tfaudit.poisons.canaries import GradientCanaries, InputCanaries, Membership
    from tfaudit.poisons.clipbkd import ClipBKD
    from tfaudit.poisons.custom import Poison
    from tfaudit.poisons.pretraining import pretrained_layers
    from tfaudit.report.results import load_result

# Names load on first use, so that `import tfaudit` is quick and leaves TensorFlow alone.
_HOMES = {
    "api": "audit audit_scores check_trainer sweep",
    "bounds.lower": "epsilon_lower_bound",
    "bounds.one_run": "one_run_bounds",
    "bounds.upper": "calibrate_noise epsilon_upper_bound",
    "config": "DPConfig",
    "data.loading": "load_data",
    "dp.forms": "Explicit Lookups OuterProducts",
    "dp.model": "make_private",
    "dp.optimizer": "DPOptimizer private_step",
    "dp.rules": "clipping_rule",
    "dp.sampling": "draw_batches",
    "errors": "SettingError StorageError TfauditError TrainerError",
    "models": "model_builder",
    "poisons.backdoor": "Backdoor",
    "poisons.canaries": "GradientCanaries InputCanaries Membership",
    "poisons.clipbkd": "ClipBKD",
    "poisons.custom": "Poison",
    "poisons.pretraining": "pretrained_layers",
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
