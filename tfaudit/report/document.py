"""What a report says, as parts. The terminal shows their `text()`, and the page all of them."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 92


def number(value: float, rounding: Callable[[float], int] = round, places: int = 2) -> str:
    """Lower bounds pass `math.floor`, so that rounding adds nothing. Nothing else becomes 0."""
    if math.isinf(value):
        return "∞"
    if rounding is round and (0 < value < 0.01 or value > 1e6):
        return f"{value:.{places}g}"
    return f"{rounding(value * 10**places) / 10**places:.{places}f}"


@dataclasses.dataclass
class Part:
    """A piece of a document, left out if false. The page has a macro of each subclass's name."""

    heading: str = dataclasses.field(default="", kw_only=True)

    def text(self) -> str:
        return ""


@dataclasses.dataclass
class Paragraph(Part):
    """Words, and an `aside` that only the page has room for.

    Attributes:
        style: "warning" or "quiet".
        needs_heading: whether the words would mislead without it, so the terminal shows it too.
    """

    words: str = ""
    aside: str = ""
    style: str = ""
    needs_heading: bool = False

    def __bool__(self) -> bool:
        return bool(self.words or self.aside)

    def text(self) -> str:
        words = f"{self.heading}: {self.words}" if self.needs_heading else self.words
        return textwrap.fill(words, _WIDTH, break_on_hyphens=False)


@dataclasses.dataclass
class Bullets(Part):
    """Each point is a lead, the words that follow it, and an aside."""

    points: Sequence[tuple[str, str, str]]

    def __bool__(self) -> bool:
        return bool(self.points)

    def text(self) -> str:
        lines = (f"- {lead} {words}" for lead, words, _ in self.points)
        return "\n\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)


@dataclasses.dataclass
class Table(Part):
    """The page colours a `status_column`, and the terminal joins the cells after it by arrows."""

    rows: Sequence[Sequence[str]]
    headed: bool = True
    status_column: int | None = None

    def text(self) -> str:
        rows = self.rows
        if (at := self.status_column) is not None:
            rows = [[*row[: at + 1], " → ".join(filter(None, row[at + 1 :]))] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclasses.dataclass
class Bars(Part):
    """Values of ε on one scale: each one's name, how it is shown, and the value."""

    bars: Sequence[tuple[str, str, float]]

    def percent(self, value: float) -> float:
        top = 1.1 * max(other for *_, other in self.bars if math.isfinite(other)) or 1
        return min(100 * value / top, 100)


class Figure(NamedTuple):
    """A picture, which is drawn only for the page."""

    title: str
    caption: str
    draw: Callable[["Axes"], None]
    inches: tuple[float, float] = (4.6, 3.2)


@dataclasses.dataclass
class Figures(Part):
    """Pictures side by side."""

    figures: Sequence[Figure]


class Document(NamedTuple):
    """A whole report. `headline` is the verdict in a sentence, and `command` repeats the run."""

    title: str
    verdict: str
    headline: str
    parts: Sequence[Part]
    command: str
    settings: Mapping[str, object]

    def text(self) -> str:
        return "\n\n".join(filter(None, [self.headline, *(p.text() for p in self.parts if p)]))
