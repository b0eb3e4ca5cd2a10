"""The report's pictures, as SVG."""

import functools
import io
import math
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tfaudit.bounds import curves, lower
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.report.text import number, scores_are_independent, start_of

MEASURED, CLAIMED, MUTED = "#0b6bcb", "#c2410c", "#6b7280"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "svg.hashsalt": "tfaudit",
    "text.parse_math": False,
}


def _svg(
    width: float = 4.6, height: float = 3.2
) -> Callable[[Callable[..., None]], Callable[[Any], bytes]]:
    """Turns `draw(axes, report)` into a function from a report to an image."""

    def decorate(draw: Callable[..., None]) -> Callable[[Any], bytes]:
        @functools.wraps(draw)
        def render(report: Any) -> bytes:
            with mpl.rc_context(_STYLE):
                figure, stream = Figure((width, height), layout="constrained"), io.BytesIO()
                draw(figure.subplots(), report)
                figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
            return stream.getvalue()

        return render

    return decorate


def _scores(result: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(result.scores_with, float), np.asarray(result.scores_without, float)


@_svg()
def score_distributions(axes: Axes, result: Any) -> None:
    sides = _scores(result)
    finite = np.concatenate(sides)
    finite = finite[np.abs(finite) < 1e100]
    threshold = result.evidence.get("threshold")
    low, high = np.quantile(finite, [0.001, 0.999]) if finite.size else (0, 0)
    margin = (high - low) / 20 or max(abs(low) / 20, 0.5)
    edges = np.linspace(low - margin, high + margin, 41)
    what = "canary" if result.kind == "one run" else "poison"
    for scores, name, colour in zip(sides, ("with", "without"), (MEASURED, MUTED), strict=True):
        shown = np.clip(np.nan_to_num(scores, nan=np.inf), edges[0], edges[-1])
        axes.stairs(
            np.histogram(shown, edges)[0],
            edges,
            fill=True,
            alpha=0.55,
            color=colour,
            label=f"{name} the {what}",
        )
    if threshold is not None and math.isfinite(threshold):
        axes.axvline(
            np.clip(threshold, edges[0], edges[-1]),
            color="black",
            linestyle="--",
            label="threshold",
        )
    axes.set(xlabel="score", ylabel="canaries" if result.kind == "one run" else "models")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8, columnspacing=1)


@_svg()
def trade_off(axes: Axes, result: Any) -> None:
    with_, without = (np.sort(np.where(np.isnan(s), np.inf, s)) for s in _scores(result))
    settings, size = result.settings, result.evidence.get("poison_size", 1)
    cuts = np.concatenate([[-np.inf], without[:: len(without) // 500 + 1], without[-1:]])
    rates = (1 - np.searchsorted(side, cuts, "right") / len(side) for side in (without, with_))
    axes.plot(*rates, color=MEASURED, label="measured")
    if scores_are_independent(result):
        _, low = lower.confidence_band(with_, without, settings["alpha"])
        _, high = lower.confidence_band(without, with_, settings["alpha"])
        grid = np.linspace(0, 1, 400)
        under = [low.at_least_with[low.at_most_without <= rate].max(initial=0) for rate in grid]
        over = [high.at_most_without[high.at_least_with >= rate].min(initial=1) for rate in grid]
        axes.fill_between(
            grid, under, over, color=MEASURED, alpha=0.18, linewidth=0, label="confidence band"
        )
    grid = np.linspace(0, 1, 200) ** 2
    if result.claimed_epsilon != result.epsilon_upper:
        claim = np.array([min(result.claimed_epsilon, 500)]), np.array([settings["delta"]])
        axes.plot(
            grid,
            curves.hit_rate_under(*claim, size, grid),
            color=CLAIMED,
            label="most that the claim allows",
        )
    elif result.kind != "scores":
        config = DPConfig(**{name: settings[name] for name in DPConfig.__dataclass_fields__})
        allowed = curves.allowed_hit_rate(
            config, neighbours_named(settings["neighbours"]), size, grid
        )
        axes.plot(grid, allowed, color=CLAIMED, label="most that the claim allows")
    axes.plot([0, 1], [0, 1], color=MUTED, linestyle=":", label="guessing")
    axes.set(xlabel="flagged wrongly", ylabel="flagged rightly", xlim=(-0.01, 1), ylim=(0, 1.01))
    axes.legend(loc="lower right", fontsize=8)


@_svg()
def growth(axes: Axes, result: Any) -> None:
    (with_, without), found = _scores(result), result.evidence
    trials = np.unique(np.linspace(1, min(len(with_), len(without)), 60).astype(int))
    counts = [
        lower.count_hits(with_[:n], without[:n], found["threshold"], found["alpha"]) for n in trials
    ]
    options = result.settings["delta"], found["poison_size"]
    axes.plot(trials, [c.epsilon(*options) for c in counts], color=MEASURED, label="lower bound")
    perfect = f"a perfect test, at poison size {found['poison_size']}"
    axes.plot(
        trials, [c.perfect().epsilon(*options) for c in counts], "--", color=MUTED, label=perfect
    )
    axes.set(xlabel="trials a side", ylabel="ε", ylim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=8)


@_svg()
def poison(axes: Axes, result: Any) -> None:
    record = np.asarray(result.poison, float)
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


@_svg(6, 4)
def measured_against_claimed(axes: Axes, sweep: Any) -> None:
    """The paper's plot. Levels are evenly spaced, so that ε = ∞ has a place."""
    claims = sorted({round(result.claimed_epsilon, 2) for result in sweep.results})
    lines: dict[str, list[tuple[int, float]]] = {}
    for result in sweep.results:
        name = f"{start_of(result)} start, clip {result.settings['l2_norm_clip']:g}"
        lines.setdefault(name, []).append(
            (claims.index(round(result.claimed_epsilon, 2)), result.epsilon_lower)
        )
    for name, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=name)
    top = (
        1.15 * max(max(result.epsilon_ceiling, result.epsilon_lower) for result in sweep.results)
        or 1
    )
    axes.plot(
        [c if math.isfinite(c) else np.nan for c in claims], "s--", color="black", label="claimed"
    )
    ceilings = [
        (claims.index(round(r.claimed_epsilon, 2)), r.epsilon_ceiling) for r in sweep.results
    ]
    axes.plot(*zip(*ceilings, strict=True), "_", markersize=16, color=MUTED, label="ceiling")
    axes.set_xticks(range(len(claims)), [number(claim) for claim in claims])
    axes.set(xlabel="claimed ε", ylabel="measured ε (lower bound)", ylim=(0, top))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8)
