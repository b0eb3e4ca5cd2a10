"""The Python call that repeats an audit or a sweep."""

from collections.abc import Mapping

from tfaudit.attacks import registry
from tfaudit.audits.results import AuditResult

_RUN_KEYWORDS = "l2_norm_clip noise_multiplier batch_size epochs learning_rate sampling"
_AUDIT_KEYWORDS = (
    "trials calibration_trials poison_size alpha delta neighbours init_scale access "
    "claimed_epsilon claims seed time_budget stop_early python"
)


def keywords(settings: Mapping[str, object], *names: str) -> str:
    given = (name for name in names if settings.get(name) not in (None, [], ()))
    return ", ".join(f"{name}={settings[name]!r}" for name in given)


def python_call(*audits: AuditResult, sweep: bool = False) -> str:
    settings, inits = audits[0].settings, dict.fromkeys(a.settings["init"] for a in audits)
    runs = (f"tfaudit.DPConfig({keywords(a.settings, *_RUN_KEYWORDS.split())})" for a in audits)
    configs = ", ".join(dict.fromkeys(runs))
    arguments = [
        "build_model, x, y" if settings["model"] else "None, x, y",
        f"[{configs}]" if sweep else configs,
        settings["model"] and (f"inits={list(inits)}" if sweep else keywords(settings, "init")),
        f"poison={registry.python_call(settings)}",
        keywords(settings, *_AUDIT_KEYWORDS.split()),
        settings["trainer"] and f"trainer={settings['trainer']}",
    ]
    return f"tfaudit.{'sweep' if sweep else 'audit'}({', '.join(str(a) for a in arguments if a)})"
