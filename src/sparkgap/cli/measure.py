"""`verify` and `bench`."""

from dataclasses import replace
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.results import show_report
from sparkgap.cli.terminal import TerminalUi
from sparkgap.deploy.target import find_target
from sparkgap.measure.bench.run import bench as run_benchmark
from sparkgap.measure.bench.workloads import FULL, QUICK, adjusted, count, words
from sparkgap.measure.report.files import ReportFiles
from sparkgap.measure.report.pages import page
from sparkgap.measure.results import AnyRun
from sparkgap.measure.store import Store
from sparkgap.measure.target import Target, base_url, key_from_environment
from sparkgap.measure.verify.catalog import select
from sparkgap.measure.verify.run import verify as run_checks
from sparkgap.state.deployment import Deployment


def verify(
    url: options.Url = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the checks that take seconds")] = False,
    only: Annotated[list[str] | None, typer.Option(metavar="LIST", help="Only these, such as tools,needles")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="LIST", help="Leave these checks out")] = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
    context: options.Context = None,
    as_json: options.Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Check that the server's answers, tool calls, cache and long prompts are right."""
    checks = select(quick=quick, only=words(only or []), skip=words(skip or []))
    files = ReportFiles(markdown, html)
    target = _target(url, model, key_env, context)
    with TerminalUi().step(f"Run {len(checks)} checks on {target.url}") as step:
        result = options.run(run_checks(target, checks, step.say, quick=quick))
    _finish(result, as_json, files)
    if result.failures:
        raise typer.Exit(1)


def bench(
    url: options.Url = None,
    quick: Annotated[bool, typer.Option("--quick", help="One small run")] = False,
    kinds: options.Kinds = None,
    streams: options.Streams = None,
    prefill: options.Prefill = None,
    prompts: options.Prompts = None,
    tokens: options.Tokens = None,
    repeats: options.Repeats = None,
    model: options.Model = None,
    key_env: options.KeyEnv = None,
    context: options.Context = None,
    as_json: options.Json = False,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Measure decode and prefill speed, and set it beside the published figures and the last run."""
    base = QUICK if quick else FULL
    workload = adjusted(
        base, kinds=kinds, streams=streams, prefill=prefill, prompts=prompts, tokens=tokens, repeats=repeats
    )
    files = ReportFiles(markdown, html)
    target = _target(url, model, key_env, context)
    with TerminalUi().step(f"Measure {target.url}") as step:
        result = options.run(run_benchmark(target, workload, step.say))
    _finish(Store.usual().beside_last(result), as_json, files)
    if result.failure:
        raise typer.Exit(1)


def _finish(result: AnyRun, as_json: bool, files: ReportFiles) -> None:
    # Shown even if it cannot be stored: it may have taken half an hour.
    try:
        TerminalUi().note(f"Stored as {Store.usual().save(result)}")
    finally:
        show_report(result.model_dump(mode="json"), page([result]), as_json, files)


def _target(url: str | None, model: str | None, key_env: str | None, context: str | None) -> Target:
    longest = None if context is None else count(context, "--context", 512, 2**24)
    key = None if key_env is None else key_from_environment(key_env)
    named = (each for each in Deployment().all() if each.running_plan() and each.state().model == model)
    found = find_target(next(named, Deployment.find(None)), None if url is None else base_url(url))
    return replace(found, model=model or found.model, key=key or found.key, context=longest or found.context)
