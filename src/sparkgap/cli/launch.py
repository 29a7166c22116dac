"""`up`, `down`, `restart` and `rollback`."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.options import say
from sparkgap.cli.prepare import INTERRUPTED, consent
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import SparkgapError, UsageError

if TYPE_CHECKING:
    from sparkgap.config.request import Request
    from sparkgap.config.spec import LaunchSpec
    from sparkgap.plan.launch import Plan


def up(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show every rank's command and change nothing")] = False,
    sparks: Annotated[int | None, typer.Option(min=1, help="Dry run for this many Sparks; contacts no node")] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay, show the logs, and stop on Ctrl-C")] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check, prepare and start a recipe; return once it has generated a token."""
    from sparkgap.config.default import default_recipe
    from sparkgap.config.request import Request
    from sparkgap.config.spec import LaunchSpec

    if sparks and not dry_run:
        raise UsageError("--sparks plans for imagined machines, which cannot be started.", fix="add --dry-run.")
    if foreground and (dry_run or as_json):
        raise UsageError("--foreground prints a running server's logs.", fix="leave out --dry-run and --json.")
    spec = LaunchSpec.of(Request.of(recipe or default_recipe(assignments or [], sparks), assignments or []))
    if dry_run:
        from sparkgap.cli.dry_run import show_plan

        options.run(show_plan(spec, sparks, as_json))
        return
    _launch(
        spec,
        lambda running, new: running.identity != new.identity and (yes or _may_replace(running, new)),
        yes,
        as_json,
    )
    if foreground:
        options.run(_stay())


def _may_replace(running: "Plan", new: "Plan") -> bool:
    changed = [name for name, value in new.settings.items() if running.settings.get(name) != value]
    other = f" with another {', '.join(changed)}" if changed else " as its recipe and model were earlier"
    cause = f"{running.name} is already running{other if running.name == new.name else ''}."
    if not options.agree(f"{cause} Replace it?"):
        raise SparkgapError(cause, fix="add --yes to replace it, or run `sparkgap down` first.")
    return True


def _launch(spec: "LaunchSpec", should_replace: Callable[["Plan", "Plan"], bool], yes: bool, as_json: bool) -> None:
    from sparkgap.cli.connect import Access
    from sparkgap.deploy import control
    from sparkgap.state import deployment as state
    from sparkgap.state import status

    steps = TerminalUi()
    # Scripts that start their own recipes were never asked, and are not now.
    ask = consent(steps, yes=yes, needs_answer=spec.recipe_file.in_catalog)
    was_ready = state.read().phase == "ready"
    try:
        changed = options.run(control.up(spec, steps, should_replace, ask), INTERRUPTED)
    except SparkgapError as error:
        if was_ready and state.read().phase == "failed":
            error.fix += " `sparkgap rollback` returns to the launch that ran before."
        raise
    plan, now = status.serving()
    warnings = _first_answers(steps) if changed else []
    for warning in warnings:
        steps.note(f"Warning: {warning}")
    if as_json:
        options.print_json(now | {"changed": changed, "warnings": warnings})
        return
    access = Access.of(plan, now)
    key = "$(sparkgap key)" if plan.common.needs_key else access.key
    say(f"\n{'Serving' if changed else 'Already serving'} {access.model} at {access.url}/v1\n")
    say(f"  export OPENAI_BASE_URL={shlex.quote(f'{access.url}/v1')} OPENAI_API_KEY={key}\n")
    say(
        options.table([["  Try it", "sparkgap chat"], ["  Watch it", f"{access.url}/"], ["  Stop it", "sparkgap down"]])
    )


def _first_answers(steps: TerminalUi) -> list[str]:
    from sparkgap.deploy.target import smoke_warnings

    with steps.step("Check its first answers"):
        return options.run(smoke_warnings(), "Interrupted. The server is running; `sparkgap down` stops it.")


async def _stay() -> None:
    import asyncio

    from sparkgap.cli.observe import log_line
    from sparkgap.deploy import control
    from sparkgap.state import deployment as state
    from sparkgap.state import logs

    follower, told = logs.Follower(logs.Reader(state.read().launch, last_bytes=0)), state.read().events[-1:]
    try:
        while not follower.finished:
            for line in follower.lines():
                say(log_line(line))
            if (events := state.read().events[-1:]) != told:
                say(f"sparkgap: {(told := events)[0].message}")
            await asyncio.sleep(0.2)
    except asyncio.CancelledError:
        await control.down(TerminalUi())
        return
    if (last := state.read()).phase != "stopped":
        raise control.why_not_ready(last)


def down(
    forget: Annotated[bool, typer.Option("--forget", help="Give up on nodes that do not answer")] = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Stop every rank and the gateway. The logs of the last ten launches stay."""
    from sparkgap.deploy import control
    from sparkgap.state import status

    changed = options.run(control.down(TerminalUi(), forget=forget))
    if as_json:
        options.print_json(status.read() | {"changed": changed})
    else:
        say("Stopped." if changed else "Nothing was running.")


def last_request(recipe: str | None, assignments: list[str] | None) -> "Request":
    """What was asked for last, with these changes; naming another recipe starts afresh."""
    from sparkgap.config import loading
    from sparkgap.config.default import default_recipe
    from sparkgap.config.request import Request
    from sparkgap.state import deployment as state

    last = state.current_plan()
    if last and (recipe is None or loading.load(recipe).source == last.request.recipe):
        return last.request.amended(assignments or [])
    return Request.of(recipe or default_recipe(assignments or []), assignments or [])


def restart(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Start the last launch again, or another. If a check fails, the running server is left alone."""
    from sparkgap.config.spec import LaunchSpec
    from sparkgap.state import deployment as state

    if recipe is None and state.current_plan() is None:
        raise SparkgapError("Nothing has been started yet.", fix="run `sparkgap up`.")
    _launch(LaunchSpec.of(last_request(recipe, assignments)), lambda *_: True, yes, as_json)


def rollback(yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Return to the last launch that worked, with the recipe and settings that it had."""
    from sparkgap.deploy import control

    _launch(control.rollback_spec(), lambda *_: True, yes, as_json)
