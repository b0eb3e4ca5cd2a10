"""What a report says, as parts. The terminal shows their `text()`, and the page all of them."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfaudit.report.looks import Look

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _LABEL_WIDTH = 92, 13
EPSILON_IS = (
    "ε (epsilon) measures how much a model can reveal about one record: lower is more private."
)


def number(value: float, rounding: Callable[[float], int] = round, places: int = 2) -> str:
    """Lower bounds pass `math.floor`, so that rounding adds nothing. Nothing else becomes 0."""
    if math.isinf(value):
        return "∞"
    if rounding is round and (0 < value < 0.01 or value > 1e6):
        return f"{value:.{places}g}"
    return f"{rounding(value * 10**places) / 10**places:.{places}f}"


def _filled(words: str, indent: int = 0) -> str:
    return textwrap.fill(words, _WIDTH - indent, break_on_hyphens=False)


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
        return _filled(f"{self.heading}: {self.words}" if self.needs_heading else self.words)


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
    """The page colours a `verdict_column`, or a `status_column`. The terminal joins the cells after
    a status by arrows."""

    rows: Sequence[Sequence[str]]
    headed: bool = True
    status_column: int | None = None
    verdict_column: int | None = None

    def text(self) -> str:
        rows = self.rows
        if (at := self.status_column) is not None:
            rows = [[*row[: at + 1], " → ".join(filter(None, row[at + 1 :]))] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclasses.dataclass
class Answer(Part):
    """To the question in its heading, which the terminal shortens to `label`. A `note` follows the
    table. Only the page has room for the `aside`."""

    label: str
    words: str
    aside: str = ""
    table: Table | None = None
    note: str = ""

    def text(self) -> str:
        words, note = (_filled(said, _LABEL_WIDTH) for said in (self.words, self.note))
        body = "\n".join(filter(None, [words, self.table.text() if self.table else "", note]))
        return self.label.ljust(_LABEL_WIDTH) + textwrap.indent(body, " " * _LABEL_WIDTH).lstrip()


@dataclasses.dataclass
class Answers(Part):
    """What a reader needs first, in boxes under the verdict."""

    answers: Sequence[Answer]

    def text(self) -> str:
        return "\n\n".join(answer.text() for answer in self.answers)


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
    """A whole report. `headline` is the verdict in a sentence, `gloss` explains its terms, and
    `command` repeats the run."""

    title: str
    look: Look
    headline: str
    parts: Sequence[Part]
    command: str
    settings: Mapping[str, object]
    gloss: str = ""

    def text(self, colour: bool = False) -> str:
        top = f"{self.headline}\n{self.look.symbol} {self.look.words}."
        if colour:
            top = f"\x1b[1;{self.look.ansi}m{top}\x1b[0m"
        parts = [top, _filled(self.gloss), *(part.text() for part in self.parts if part)]
        return "\n\n".join(filter(None, parts))
