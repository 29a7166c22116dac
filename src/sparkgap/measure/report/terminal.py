"""A report in the terminal. Every string goes in as Text, so that none is read as Rich's markup."""

from collections.abc import Iterable

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from sparkgap.measure.report.blocks import Block, Heading, Line, Table, printable

STYLES = {"": "", "good": "green", "bad": "bold red", "warn": "yellow", "dim": "dim"}


def show(blocks: Iterable[Block], console: Console) -> None:
    for block in blocks:
        match block:
            case Heading():
                console.print(Text(printable(block.text), "bold"))
            case Line():
                console.print(_text(block))
            case Table():
                console.print(_table(block))


def _text(line: Line) -> Text:
    return Text(printable(line.text), STYLES[line.tone])


def _table(block: Table) -> rich.table.Table:
    table = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column, (name, numeric) in enumerate(zip(block.header, block.numeric, strict=True)):
        # Headings and sentences wrap; names and figures never do.
        words = [*name.split(), *(row[column].text for row in block.rows)]
        widest = max(map(len, words))
        table.add_column(
            Text(printable(name)),
            justify="right" if numeric else "left",
            overflow="fold",
            width=widest if widest <= 20 else None,
        )
    for row in block.rows:
        table.add_row(*map(_text, row))
    return table
