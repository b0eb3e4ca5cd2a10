"""report.html: one file, with no script and nothing to fetch."""

import base64
import math
from typing import Any

import jinja2
import numpy as np

from tfaudit.report import repeat, text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfaudit.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(report: Any) -> str:
    audit = report.kind not in ("check", "sweep")
    return _TEMPLATES.get_template("report.html.jinja").render(
        report=report,
        first=text.audits_in(report)[0],
        text=text,
        command=report.command or repeat.python_call(report),
        scale=_scale(report) if audit else [],
        pictures=[] if report.kind == "check" else _pictures(report),
    )


def _scale(result: Any) -> list[tuple[str, str, float]]:
    """Bars on one scale: (name, value, percent of the width)."""
    bars = [
        ("Claimed", text.number(result.claimed_epsilon), result.claimed_epsilon),
        ("Measured", "≥ " + text.number(result.epsilon_lower, math.floor), result.epsilon_lower),
        ("Ceiling", text.number(result.epsilon_ceiling), result.epsilon_ceiling),
    ]
    top = 1.1 * max(value for *_, value in bars if math.isfinite(value)) or 1
    return [(name, shown, min(100 * value / top, 100)) for name, shown, value in bars]


def _pictures(report: Any) -> list[tuple[str, str, str]]:
    """(title, caption, image in base64)."""
    from tfaudit.report import plots

    if report.kind == "sweep":
        chosen = [
            ("Measured against claimed ε", text.sweep_note(report), plots.measured_against_claimed)
        ]
    else:
        independent = text.scores_are_independent(report)
        band = " The band must not clear the claim." * independent
        chosen = [
            (
                "Scores",
                "The less the two overlap, the more the training leaks.",
                plots.score_distributions,
            ),
            (
                "Trade-off curve",
                f"What the test achieves at each threshold.{band}",
                plots.trade_off,
            ),
        ]
        if report.kind == "paired" and independent:
            caption = "For orientation: only the planned number of trials gives a valid bound."
            chosen.append(("The bound as trials grow", caption, plots.growth))
        if report.poison is not None:
            about = "".join(
                f" {k.replace('_', ' ').capitalize()}: {v}."
                for k, v in report.evidence["poison"].items()
            )
            span = f"Values from {np.min(report.poison):.3g} to {np.max(report.poison):.3g}."
            chosen.append(("The poison", span + about, plots.poison))
    return [
        (title, caption, base64.b64encode(draw(report)).decode()) for title, caption, draw in chosen
    ]
