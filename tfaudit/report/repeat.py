"""The Python call that repeats an audit or a check."""

from typing import Any

from tfaudit.attacks import registry
from tfaudit.report.text import audits_in, starts_in

_RUN_KEYWORDS = "l2_norm_clip noise_multiplier batch_size epochs learning_rate sampling"
_AUDIT_KEYWORDS = (
    "trials calibration_trials poison_size alpha delta neighbours init_scale access "
    "claimed_epsilon seed time_budget stop_early python"
)


def python_call(report: Any) -> str:
    settings = audits_in(report)[0].settings

    def keywords(*names: str, of: dict[str, Any] = settings) -> str:
        return ", ".join(f"{name}={of[name]!r}" for name in names if of.get(name) is not None)

    if report.kind == "check":
        return f"tfaudit.check_trainer({settings['trainer']}, {keywords('sampling', 'alpha')})"
    if report.kind == "scores":
        return f"tfaudit.audit_scores(scores_with, scores_without, {keywords(*settings)})"
    runs = dict.fromkeys(
        f"tfaudit.DPConfig({keywords(*_RUN_KEYWORDS.split(), of=audit.settings)})"
        for audit in audits_in(report)
    )
    configs = ", ".join(runs)
    audit = keywords(*_AUDIT_KEYWORDS.split()) + (
        f", trainer={settings['trainer']}" if settings["trainer"] else ""
    )
    model = "build_model" if settings["model"] else "None"
    if report.kind == "sweep":
        call, start = f"sweep({model}, x, y, [{configs}]", f", inits={starts_in(report)}"
    else:
        call, start = f"audit({model}, x, y, {configs}", f", {keywords('init')}"
    call += start if settings["model"] else ""
    poison = registry.python_call(settings)
    return f"tfaudit.{call}, poison={poison}, {audit})"
