"""`verify`, `bench`, `results` and `compare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sparkgap.cli import measure_options as options
from sparkgap.cli.options import Json, run
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import UsageError

if TYPE_CHECKING:
    from sparkgap.measure.results import AnyRun

RUN_HELP = "A result file, a stored run's id, or bench, bench~1, verify... for the newest and those before"


def verify(
    url: options.Url = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the checks that take seconds")] = False,
    only: Annotated[list[str] | None, typer.Option(help="Run these checks, such as tools,needles")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Leave these checks out")] = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
    context: options.Context = None,
    as_json: Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Check that the server's answers, tool calls, cache and long prompts are right."""
    from sparkgap.measure.bench.workloads import words
    from sparkgap.measure.verify.catalog import select
    from sparkgap.measure.verify.run import verify as run_checks

    checks = select(quick=quick, only=words(only or []), skip=words(skip or []))
    output = options.Output(as_json, markdown, html)
    target = options.target(url, model, key_env, context)
    with TerminalUi().step(f"Run {len(checks)} checks on {target.url}") as step:
        result = run(run_checks(target, checks, step.say, quick=quick))
    _finish(result, output)
    if result.failures:
        raise typer.Exit(1)


def bench(
    url: options.Url = None,
    quick: Annotated[bool, typer.Option("--quick", help="One small run")] = False,
    kinds: options.Kinds = None,
    streams: options.Streams = None,
    prefill: options.Prefill = None,
    tokens: options.Tokens = None,
    repeats: options.Repeats = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
    context: options.Context = None,
    as_json: Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Measure decode and prefill speed, and set it beside the published figures and the last run."""
    from sparkgap.measure.bench.run import bench as run_benchmark
    from sparkgap.measure.bench.workloads import FULL, QUICK, adjusted
    from sparkgap.measure.store import Store

    workload = adjusted(QUICK if quick else FULL, kinds, streams, prefill, tokens, repeats)
    output = options.Output(as_json, markdown, html)
    target = options.target(url, model, key_env, context)
    with TerminalUi().step(f"Measure {target.url}") as step:
        result = run(run_benchmark(target, workload, step.say))
    _finish(Store.usual().beside_last(result), output)
    if result.failure:
        raise typer.Exit(1)


def _finish(result: "AnyRun", output: options.Output) -> None:
    from sparkgap.measure.report.pages import page
    from sparkgap.measure.store import Store

    # Shown even if it cannot be stored: it may have taken half an hour.
    try:
        TerminalUi().note(f"Stored as {Store.usual().save(result)}")
    finally:
        output.emit(result.model_dump(mode="json"), page([result]))


def results(
    names: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help=RUN_HELP)] = None,
    list_runs: Annotated[bool, typer.Option("--list", help="List the stored runs")] = False,
    as_json: Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Show stored runs again; by default the newest bench and verify, as one report."""
    from sparkgap.measure.report.pages import index, page
    from sparkgap.measure.store import Store

    output, store = options.Output(as_json, markdown, html), Store.usual()
    runs: Sequence[AnyRun] = [store.find(name) for name in names] if names else store.stored(every=list_runs)
    if not runs and not list_runs:
        raise UsageError("No run is stored yet.", fix="run `sparkgap bench` or `sparkgap verify`.")
    output.emit({"runs": [each.model_dump(mode="json") for each in runs]}, index(runs) if list_runs else page(runs))


def compare(
    before: Annotated[str, typer.Argument(metavar="A", help=RUN_HELP)],
    after: Annotated[str, typer.Argument(metavar="B", help="The run to judge against A")],
    as_json: Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Say what changed between two runs, and whether it is more than noise."""
    from sparkgap.measure.compare import compare as compare_runs
    from sparkgap.measure.report.changes import comparison_page
    from sparkgap.measure.store import Store

    output, store = options.Output(as_json, markdown, html), Store.usual()
    comparison = compare_runs(store.find(before), store.find(after))
    output.emit(comparison.model_dump(mode="json"), list(comparison_page(comparison)))
