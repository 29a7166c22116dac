"""`status` and `logs`."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sparkgap.cli import options
from sparkgap.cli.options import say, table
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import printable

if TYPE_CHECKING:
    from sparkgap.state.logs import Line

Back = Annotated[int, typer.Option(min=0, metavar="N", help="The launch N before the latest")]


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date until Ctrl-C")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the state, each node's memory, live rates and recent events."""
    from sparkgap.state.status import read

    if watch and as_json:
        raise UsageError("--json prints one object, so it cannot watch.", fix="poll the gateway's /status.json.")
    if as_json:
        options.print_json(read())
    elif not watch:
        say(_status_text(read()))
    else:
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                text = printable(_status_text(read()))
                print(f"\x1b[H\x1b[2J{text}" if sys.stdout.isatty() else f"{text}\n", flush=True)
                time.sleep(1)


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def _status_text(now: dict[str, Any]) -> str:
    doing = now["doing"] or ("not healthy" if now["state"] == "ready" and not now["healthy"] else "")
    summary = [["state", f"{now['state']}: {doing}" if doing else now["state"]]]
    if now["state"] != "stopped":
        summary += [[key, str(now[key])] for key in ("recipe", "model", "endpoint", "restarts") if now[key] is not None]
    if now["state"] == "ready" and "rates" in now:
        summary += _load(now)
    parts = [table(summary)]
    if failure := now["failure"]:
        parts.append(str(SparkgapError(**failure)))
    if now["ranks"]:
        parts.append(table([["RANK", "HOST", "PID", "AVAILABLE", "LOWEST", "FLOOR"], *map(_rank_row, now["ranks"])]))
    if now["state"] != "stopped":
        parts.append("\n".join(f"{_clock(event['time'])}  {event['message']}" for event in now["events"][-6:]))
    return "\n\n".join(filter(None, parts))


def _load(now: dict[str, Any]) -> list[list[str]]:
    rates, requests = now["rates"], now["requests"]
    figures = [
        ("decode", rates["decode_tok_s"], "{:.1f} tok/s"),
        ("prefill", rates["prefill_tok_s"], "{:.0f} tok/s"),
        ("drafts", rates["draft_acceptance"], "{:.0%} accepted"),
        ("prompts", now["prompt_limit"], "up to {:,} tokens fit in memory"),
    ]
    rows = [[name, form.format(value)] for name, value, form in figures if value is not None]
    return [*rows, ["requests", f"{requests['running']} running, {requests['waiting']} waiting"]]


def _rank_row(rank: dict[str, Any]) -> list[str]:
    from sparkgap.core.value import gib

    sizes = [
        gib(rank["memory"][f"{key}_bytes"]) if rank["memory"] else "-" for key in ("available", "low_water", "floor")
    ]
    host = rank["host"] + (" (no answer)" if rank["reachable"] is False else "")
    return [str(rank["rank"]), host, str(rank["pid"] or "-"), *sizes]


def log_line(line: "Line") -> str:
    return f"{_clock(line.time)} rank {line.rank} | {line.text}"


def earlier_launch(back: int) -> str:
    from sparkgap.state import deployment as state

    if not (launches := state.launches()):
        raise SparkgapError("Nothing has been started yet, so there are no logs.", fix="run `sparkgap up`.")
    if back >= len(launches):
        raise UsageError(f"The logs go back {len(launches) - 1} launches.", fix="use a smaller --back.")
    return launches[-1 - back]


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank")] = None,
    back: Back = 0,
) -> None:
    """Print the ranks' logs, merged by time."""
    from sparkgap.state import deployment as state
    from sparkgap.state.logs import Follower, Reader

    plan = state.launch_plan(launch := earlier_launch(back))
    if plan and rank is not None and rank >= len(plan.ranks):
        raise UsageError(f"That launch has no rank {rank}.", fix=f"use --rank 0 to {len(plan.ranks) - 1}.")
    reader = Reader(launch, rank)
    for line in reader.lines():
        print(log_line(line))
    follower = Follower(reader)
    with contextlib.suppress(KeyboardInterrupt):
        while follow and not back and not follower.finished:
            sys.stdout.flush()
            time.sleep(0.2)
            for line in follower.lines():
                print(log_line(line))
