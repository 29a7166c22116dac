"""The options that the measuring commands share, and what they turn into."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from sparkgap.cli.options import print_json
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.measure.report import html, markdown, terminal
from sparkgap.measure.report.blocks import Block

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="A server's URL, ending in /v1; default: the running deployment"),
]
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

PIPED_WIDTH = 160


@dataclass(frozen=True)
class Output:
    as_json: bool
    markdown: Path | None = None
    html: Path | None = None

    def __post_init__(self) -> None:
        """Refuse a bad path before the work, not after it."""
        for path in filter(None, (self.markdown, self.html)):
            if os.path.isdir(path) or not os.path.isdir(path.parent):
                raise UsageError(f"Cannot write a report to {path}.", fix="name a file in a folder that exists.")

    def emit(self, data: dict[str, Any], blocks: Sequence[Block]) -> None:
        if self.as_json:
            print_json(**data)
        else:
            terminal.show(blocks, Console() if Console().is_terminal else Console(width=PIPED_WIDTH))
        for path, render in ((self.markdown, markdown.to_markdown), (self.html, html.to_html)):
            if path:
                _write(path, render(blocks))


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        fix = "`sparkgap results` writes it again, to another path."
        raise SparkgapError(f"Cannot write {path}: {error.strerror}.", fix=fix) from None
    TerminalUi().note(f"Wrote {path}")
