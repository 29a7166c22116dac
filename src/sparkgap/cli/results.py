"""`results` and `compare`, and how every measuring command prints its report."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from sparkgap.cli import options
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import UsageError
from sparkgap.measure.compare import compare as compare_runs
from sparkgap.measure.report import terminal
from sparkgap.measure.report.blocks import Block
from sparkgap.measure.report.changes import comparison_page
from sparkgap.measure.report.files import ReportFiles
from sparkgap.measure.report.pages import index, page
from sparkgap.measure.store import Store

RUN_HELP = "A result file, a stored run's id, or bench, bench~1, verify... for the newest and those before"


def results(
    names: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=RUN_HELP)] = None,
    list_runs: Annotated[bool, typer.Option("--list", help="List the stored runs")] = False,
    as_json: options.Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Show stored runs again; by default the newest bench and verify, as one report."""
    files, store = ReportFiles(markdown, html), Store.usual()
    runs = [store.find(name) for name in names] if names else store.stored(every=list_runs)
    if not runs and not list_runs:
        raise UsageError("No run is stored yet.", fix="run `sparkgap bench` or `sparkgap verify`.")
    show_report({"runs": runs}, index(runs) if list_runs else page(runs), as_json, files)


def compare(
    before: Annotated[str, typer.Argument(metavar="A", help=RUN_HELP)],
    after: Annotated[str, typer.Argument(metavar="B", help="The run to judge against A")],
    as_json: options.Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Say what changed between two runs, and whether it is more than noise."""
    files, store = ReportFiles(markdown, html), Store.usual()
    comparison = compare_runs(store.find(before), store.find(after))
    show_report(comparison.model_dump(mode="json"), list(comparison_page(comparison)), as_json, files)


def show_report(data: dict[str, Any], blocks: Sequence[Block], as_json: bool, files: ReportFiles) -> None:
    if as_json:
        options.print_json(**data)
    else:
        terminal.show(blocks, terminal.standard_output())
    for path in files.write(blocks):
        TerminalUi().note(f"Wrote {path}")
