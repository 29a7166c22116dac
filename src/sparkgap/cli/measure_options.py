"""The options that the measuring commands share, and how they print."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from sparkgap.cli.options import print_json
from sparkgap.cli.terminal import TerminalUi
from sparkgap.measure.report import terminal
from sparkgap.measure.report.blocks import Block
from sparkgap.measure.report.files import ReportFiles

Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="Ending in /v1; default: the running server")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="The model, where the server has several")]
KeyEnv = Annotated[str | None, typer.Option(metavar="VARIABLE", help="The environment variable with the server's key")]
Context = Annotated[str | None, typer.Option(metavar="TOKENS", help="Send no longer prompt than this, such as 128K")]

Kinds = Annotated[str | None, typer.Option(metavar="LIST", help="Of prose,code,structured,json; or none")]
Streams = Annotated[str | None, typer.Option(metavar="LIST", help="Numbers of streams, such as 1,4,16")]
Prefill = Annotated[str | None, typer.Option(metavar="LIST", help="Prompt lengths, such as 4K,64K; or none")]
Tokens = Annotated[int | None, typer.Option(min=8, max=32768, help="Tokens in each reply")]
Repeats = Annotated[int | None, typer.Option(min=1, max=100, help="Rounds; more of them show smaller differences")]

Markdown = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as Markdown")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one HTML file, with plots")]


def show(data: dict[str, Any], blocks: Sequence[Block], as_json: bool, files: ReportFiles) -> None:
    if as_json:
        print_json(**data)
    else:
        terminal.show(blocks, terminal.standard_output())
    for path in files.write(blocks):
        TerminalUi().note(f"Wrote {path}")
