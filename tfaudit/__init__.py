"""How private is my DP-SGD, really? Train Keras models privately, and audit any trainer."""

import ast
import importlib
import inspect
import sys
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from tfaudit.api import audit, audit_scores, check_trainer, sweep
    from tfaudit.attacks.base import Attack, AttackContext, AttackerView, Candidate
    from tfaudit.attacks.builtin.backdoor import Backdoor
    from tfaudit.attacks.builtin.clipbkd import ClipBKD
    from tfaudit.attacks.builtin.one_run import GradientCanaries, InputCanaries, Membership
    from tfaudit.attacks.builtin.pool import CanaryPool
    from tfaudit.attacks.canaries import CanarySet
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
    from tfaudit.mechanism.neighbours import Change
    from tfaudit.models import model_builder
    from tfaudit.report.results import load_result
    from tfaudit.trials.jobs import Query

# The imports above are the public names. Each loads on first use, so that `import tfaudit` is
# quick and leaves TensorFlow alone.
_MODULES = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[__name__])))
    if isinstance(node, ast.ImportFrom) and node.module != "typing"
    for alias in node.names
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'tfaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
