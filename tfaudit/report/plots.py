"""The report's pictures, as SVG."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.audits.results import AuditResult
from tfaudit.bounds import lower
from tfaudit.report.document import Figure, number
from tfaudit.report.exposure import BY_EPSILON, Limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURED, CLAIMED, MUTED = "#0b6bcb", "#111827", "#6b7280"
_RAREST = 1e-5


def svg(figure: Figure) -> bytes:
    import matplotlib.figure  # It takes a while to load.

    with matplotlib.rc_context(
        {"svg.hashsalt": "tfaudit", "text.parse_math": False, "font.size": 10}
    ):
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("legend", frameon=False, fontsize=8)
        picture, stream = (
            matplotlib.figure.Figure(figure.inches, layout="constrained"),
            io.BytesIO(),
        )
        figure.draw(picture.subplots())
        picture.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def score_distributions(result: AuditResult, axes: Axes) -> None:
    sides, found = result.scores, result.evidence
    finite = np.concatenate(sides)
    finite = finite[np.abs(finite) < 1e100]
    low, high = np.quantile(finite, [0.001, 0.999]) if finite.size else (0, 0)
    margin = (high - low) / 20 or max(abs(low) / 20, 0.5)
    edges = np.linspace(low - margin, high + margin, 41)
    for scores, name, colour in zip(sides, ("with", "without"), (MEASURED, MUTED), strict=True):
        shown = np.clip(np.nan_to_num(scores, nan=np.inf), edges[0], edges[-1])
        heights, label = np.histogram(shown, edges)[0], f"{name} the {found.planted}"
        axes.stairs(heights, edges, fill=True, alpha=0.55, color=colour, label=label)
    if found.threshold is not None and math.isfinite(found.threshold):
        place = np.clip(found.threshold, edges[0], edges[-1])
        axes.axvline(place, color="black", linestyle="--", label="threshold")
    axes.set(xlabel="score", ylabel=found.scored)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1)


def trade_off(result: AuditResult, limits: Mapping[str, Limit], axes: Axes) -> None:
    found = result.evidence.measured_trade_off(*result.scores)
    rarest = min(max(3 / max(found.others, 1), _RAREST), 1)
    grid = np.geomspace(min(rarest, 1e-3), 1, 200)
    seen = np.geomspace(rarest, 1, 400)
    axes.plot(seen, np.interp(seen, *found[:2]), color=MEASURED, linewidth=2.2, label="measured")
    if result.evidence.independent:
        with_, without = result.scores
        _, low = lower.confidence_band(with_, without, result.stated["alpha"])
        _, high = lower.confidence_band(without, with_, result.stated["alpha"])
        under = [low.at_least_with[low.at_most_without <= rate].max(initial=0) for rate in seen]
        over = [high.at_most_without[high.at_least_with >= rate].min(initial=1) for rate in seen]
        axes.fill_between(
            seen, under, over, color=MEASURED, alpha=0.15, linewidth=0, label="confidence band"
        )
    for name, limit in limits.items():
        style = "-" if name == BY_EPSILON else "--"
        axes.plot(grid, limit(grid), style, color=CLAIMED, linewidth=1.2, label=name)
    axes.plot(grid, grid, color=MUTED, linestyle=":", label="blind guessing")
    axes.set(xscale="log", yscale="log", xlim=(grid[0], 1), ylim=(grid[0], 1.2))
    axes.set(xlabel="false alarms", ylabel="hits")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
    axes.minorticks_off()
    axes.grid(color="#e5e7eb")
    axes.legend(loc="lower right")


def growth(result: AuditResult, axes: Axes) -> None:
    found = result.evidence
    trials, epsilons = np.transpose([(0, 0), *found.growth])
    models = np.append(trials * found.models_per_trial, found.models_counted)
    epsilons = np.append(epsilons, epsilons[-1])
    axes.step(models, epsilons, where="post", color=MEASURED, linewidth=2.2, label="lower bound")
    if math.isfinite(result.claimed_epsilon):
        axes.axhline(result.claimed_epsilon, color=CLAIMED, linewidth=1.2, label="claim")
    axes.set(
        xlabel="models",
        ylabel="ε",
        xlim=(0, 1.02 * models[-1]),
        ylim=(0, 1.05 * axes.get_ylim()[1]),
    )
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def poison(record: np.ndarray, axes: Axes) -> None:
    record = record[..., 0] if record.ndim == 3 and record.shape[-1] == 1 else record
    if record.ndim == 2:
        axes.figure.colorbar(axes.imshow(record, interpolation="none"))
        axes.set_axis_off()
    elif record.shape[2:] == (3,):
        axes.imshow((record - record.min()) / (np.ptp(record) or 1), interpolation="none")
        axes.set_axis_off()
    else:
        axes.plot(record.ravel(), color=MEASURED, linewidth=1)
        axes.set(xlabel="feature", ylabel="value")


def measured_against_claimed(audits: Sequence[AuditResult], names: list[str], axes: Axes) -> None:
    """The paper's plot: a line for each name. Levels are evenly spaced, so ε = ∞ has a place."""
    claims, levels = np.unique([round(a.claimed_epsilon, 2) for a in audits], return_inverse=True)
    points = sorted(zip(levels, (audit.epsilon_lower for audit in audits), names, strict=True))
    for name in dict.fromkeys(names):
        line = [(level, epsilon) for level, epsilon, of in points if of == name]
        axes.plot(*zip(*line, strict=True), marker="o", label=name)
    axes.plot(np.where(np.isfinite(claims), claims, np.nan), "s--", color="black", label="claimed")
    ceilings = [audit.epsilon_ceiling for audit in audits]
    axes.plot(levels, ceilings, "_", markersize=16, color=MUTED, label="ceiling")
    axes.set_xticks(range(len(claims)), [number(claim) for claim in claims])
    top = 1.15 * max(*ceilings, *(audit.epsilon_lower for audit in audits)) or 1
    axes.set(xlabel="claimed ε", ylabel="measured ε (lower bound)", ylim=(0, top))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
