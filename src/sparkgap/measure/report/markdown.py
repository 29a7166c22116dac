"""A report as GitHub's Markdown, to paste into a README."""

import re
from collections.abc import Iterable

from sparkgap.measure.report.blocks import Block, Heading, Line, Table, one_line

# An underscore inside a word is no emphasis, and settings' names read better without a backslash.
SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[#\s-])")


def to_markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        match block:
            case Heading():
                parts.append(f"### {_escaped(block.text)}")
            case Line():
                parts.append(_line(block))
            case Table():
                rows = [map(_escaped, block.header), ("--:" if numeric else "---" for numeric in block.numeric)]
                parts.append("\n".join(f"| {' | '.join(r)} |" for r in [*rows, *(map(_line, r) for r in block.rows)]))
    return "\n\n".join(parts) + "\n"


def _escaped(text: str) -> str:
    return SPECIAL.sub(r"\\\g<0>", one_line(text))


def _line(line: Line) -> str:
    return f"**{_escaped(line.text)}**" if line.tone == "bad" else _escaped(line.text)
