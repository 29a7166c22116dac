"""A report as one HTML file that needs nothing else: no script, and no outside font, style or image."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files

from sparkgap.measure.report.blocks import Block, Heading, Line, Plots, Table, one_line
from sparkgap.measure.report.svg import figure

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>sparkgap: {title}</title>
<style>
{style}</style>
<main>
{body}
</main>
</html>
"""


def to_html(blocks: Sequence[Block]) -> str:
    title = next((block.text for block in blocks if isinstance(block, Heading)), "report")
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return PAGE.format(title=_text(title), style=style, body="\n".join(map(_block, blocks)))


def _text(text: str) -> str:
    return escape(one_line(text))


def _block(block: Block) -> str:
    match block:
        case Heading():
            return f"<h2>{_text(block.text)}</h2>"
        case Line():
            return f'<p class="{block.tone}">{_text(block.text)}</p>'
        case Table():
            head = _row("th", [Line(name) for name in block.header], block.numeric)
            body = "\n".join(_row("td", row, block.numeric) for row in block.rows)
            return f'<div class="table"><table><thead>{head}</thead><tbody>\n{body}\n</tbody></table></div>'
        case Plots():
            return f'<div class="plots">{"".join(map(figure, block.plots))}</div>'


def _row(tag: str, cells: Sequence[Line], numeric: Sequence[bool]) -> str:
    drawn = (
        f'<{tag} class="{"number " * is_number}{cell.tone}">{_text(cell.text)}</{tag}>'
        for cell, is_number in zip(cells, numeric, strict=True)
    )
    return f"<tr>{''.join(drawn)}</tr>"
