"""The report's pictures, as SVG."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfaudit.audits.results import AuditResult
from tfaudit.bounds import lower
from tfaudit.report.document import Figure, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURED, CLAIMED, MUTED = "#0b6bcb", "#c2410c", "#6b7280"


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


def trade_off(
    result: AuditResult, allowed: Callable[[np.ndarray], np.ndarray | None], axes: Axes
) -> None:
    """`allowed` gives the claim's highest hit rates, if it can."""
    with_, without = (np.sort(np.where(np.isnan(s), np.inf, s)) for s in result.scores)
    cuts = np.concatenate([[-np.inf], without[:: len(without) // 500 + 1], without[-1:]])
    rates = (1 - np.searchsorted(side, cuts, "right") / len(side) for side in (without, with_))
    axes.plot(*rates, color=MEASURED, label="measured")
    if result.evidence.independent:
        _, low = lower.confidence_band(with_, without, result.stated["alpha"])
        _, high = lower.confidence_band(without, with_, result.stated["alpha"])
        grid = np.linspace(0, 1, 400)
        under = [low.at_least_with[low.at_most_without <= rate].max(initial=0) for rate in grid]
        over = [high.at_most_without[high.at_least_with >= rate].min(initial=1) for rate in grid]
        axes.fill_between(
            grid, under, over, color=MEASURED, alpha=0.18, linewidth=0, label="confidence band"
        )
    grid = np.linspace(0, 1, 200) ** 2
    if (most := allowed(grid)) is not None:
        axes.plot(grid, most, color=CLAIMED, label="most that the claim allows")
    axes.plot([0, 1], [0, 1], color=MUTED, linestyle=":", label="guessing")
    axes.set(xlabel="flagged wrongly", ylabel="flagged rightly", xlim=(-0.01, 1), ylim=(0, 1.01))
    axes.legend(loc="lower right")


def growth(counts: Sequence[lower.Counts], delta: float, size: int, axes: Axes) -> None:
    trials = [c.trials_with for c in counts]
    axes.plot(trials, [c.epsilon(delta, size) for c in counts], color=MEASURED, label="lower bound")
    perfect = [c.perfect().epsilon(delta, size) for c in counts]
    axes.plot(trials, perfect, "--", color=MUTED, label=f"a perfect test, at poison size {size}")
    axes.set(xlabel="trials a side", ylabel="ε", ylim=(0, None))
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
