"""The parts that a report is made of, in no particular format. All their text is plain text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["", "good", "bad", "warn", "dim"]

# Control characters drive terminals; the others reorder the text around them or cannot be encoded.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """One line that is safe to show, whatever a model or a server put in it."""
    return UNPRINTABLE.sub("\ufffd", " ".join(text.split()))


@dataclass(frozen=True)
class Line:
    """A paragraph, or a table cell with a tone."""

    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Line]]
    numeric: Sequence[bool]


@dataclass(frozen=True)
class Point:
    x: int
    y: float
    samples: Sequence[float] = ()


@dataclass(frozen=True)
class Plot:
    """Lines over evenly spaced values of x."""

    title: str
    x_title: str
    series: dict[str, list[Point]]


@dataclass(frozen=True)
class Plots:
    """Drawn in HTML only; the tables hold the same figures."""

    plots: Sequence[Plot]


Block = Heading | Line | Table | Plots


def table(rows: Sequence[dict[str, str | Line]], text: Sequence[str]) -> Table:
    """Columns are numbers unless named in `text`. One that is empty in every row is left out."""
    cells = [{name: Line(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows]
    names = dict.fromkeys(name for row in cells for name in row)
    header = [name for name in names if any(row[name].text for row in cells if name in row)]
    body = [[row.get(name, Line("")) for name in header] for row in cells]
    return Table(header, body, [name not in text for name in header])
