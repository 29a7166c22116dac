"""A report in the terminal. Every string goes in as Text, so that none is read as Rich's markup."""

import io
from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from sparkgap.measure.report.blocks import Block, Heading, Line, Table, one_line

STYLES = {"": "", "good": "green", "bad": "bold red", "warn": "yellow", "dim": "dim"}
SHORT_CELL = 20
PIPED_WIDTH = 160


def standard_output() -> Console:
    return Console() if Console().is_terminal else Console(width=PIPED_WIDTH)


def show(blocks: Iterable[Block], console: Console) -> None:
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="replace")  # A reply can hold characters that the locale lacks.
    for block in blocks:
        match block:
            case Heading():
                console.print(Text(one_line(block.text), "bold"))
            case Line():
                console.print(_text(block))
            case Table():
                console.print(_table(block, console.width))


def _text(line: Line) -> Text:
    return Text(one_line(line.text), STYLES[line.tone])


def _table(block: Table, width: int) -> rich.table.Table:
    table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    widest = [max(len(row[column].text) for row in block.rows) for column in range(len(block.header))]
    cramped = sum(max(cell, len(name)) + 2 for cell, name in zip(widest, block.header, strict=True)) > width
    for name, numeric, cell in zip(block.header, block.numeric, widest, strict=True):
        # Where room is short, headings and sentences wrap; names and figures never do.
        fixed = max(cell, *map(len, name.split())) if cramped and cell <= SHORT_CELL else None
        table.add_column(Text(one_line(name)), justify="right" if numeric else "left", overflow="fold", width=fixed)
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table
