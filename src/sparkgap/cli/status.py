"""`status`."""

import asyncio
import contextlib
import shlex
import sys
import time
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.options import clock, table
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import printable
from sparkgap.core.value import gib
from sparkgap.recipes.common import DEFAULT_NAME, is_loopback
from sparkgap.state.deployment import Deployment
from sparkgap.state.status import LiveStatus, RankReport, Status, read_status


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date until Ctrl-C")] = False,
    name: options.Name = None,
    url: options.Url = None,
    key_env: options.KeyEnv = None,
    as_json: options.Json = False,
) -> None:
    """Show the state, each node's memory, live rates and recent events."""
    if watch and as_json:
        raise UsageError("--json prints one object, so it cannot watch.", fix="poll the gateway's /status.json.")
    if key_env is not None and url is None:
        raise UsageError("--key-env is the key for --url.", fix="add --url, or leave it out on the head.")

    def read() -> Status:
        if url is None:
            return read_status(Deployment.find(name))
        from sparkgap.cli import remote  # Its HTTP client is slow to import.

        return remote.status(remote.target(url, key_env), name)

    if as_json:
        options.print_json(**read().model_dump())
    elif not watch:
        options.say(_text(read()))
    else:
        answered = False
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                try:
                    text, answered = printable(_text(read())), True
                except SparkgapError as error:
                    if not (url and answered) or isinstance(error.__context__, asyncio.CancelledError):
                        raise
                    text = printable(str(error))  # The head may be back in a moment.
                print(f"\x1b[H\x1b[2J{text}" if sys.stdout.isatty() else f"{text}\n", flush=True)
                time.sleep(1)


def _text(now: Status) -> str:
    doing = now.doing or ("not healthy" if now.state == "ready" and not now.healthy else "")
    summary = [["state", f"{now.state}: {doing}" if doing else now.state]]
    if now.state != "stopped":
        about = {"recipe": now.recipe, "model": now.model, "endpoint": now.endpoint, "listens": _reach(now)}
        about |= {"set": assignments_text(now.overrides) or None, "restarts": str(now.restarts)}
        summary += [[name, value] for name, value in about.items() if value is not None]
    if now.state == "ready" and isinstance(now, LiveStatus):
        summary += _load(now)
    parts = [table(summary), Deployment(name=now.name).advice(str(now.failure.error())) if now.failure else ""]
    if any(each.name != DEFAULT_NAME for each in now.deployments):
        rows = [[each.name, each.model or "-", each.state] for each in now.deployments]
        parts[:1] = [table([["NAME", "MODEL", "STATE"], *rows]), table([["name", now.name], *summary])]
    if now.ranks:
        parts.append(table([["RANK", "HOST", "PID", "AVAILABLE", "LOWEST", "FLOOR"], *map(_rank_row, now.ranks)]))
    if now.state != "stopped":
        parts.append("\n".join(f"{clock(event.time)}  {event.message}" for event in now.events[-6:]))
    return "\n\n".join(filter(None, parts))


def assignments_text(settings: dict[str, str]) -> str:
    return " ".join(shlex.quote(f"{name}={value}") for name, value in settings.items())


def _reach(now: Status) -> str | None:
    """Says who can use the server."""
    if not (host := now.listens):
        return None
    where = {"0.0.0.0": "every address (0.0.0.0)", "::": "every address (::)"}.get(host, host)
    if is_loopback(host):
        return f"on this machine only{'; clients need a key' if now.needs_key else ''}"
    return f"on {where}; {'clients need a key' if now.needs_key else 'open to anyone, with no key'}"


def _load(now: LiveStatus) -> list[list[str]]:
    figures = [
        ("decode", now.rates.decode_tok_s, "{:.1f} tok/s"),
        ("prefill", now.rates.prefill_tok_s, "{:.0f} tok/s"),
        ("drafts", now.rates.draft_acceptance, "{:.0%} accepted"),
        ("prompts", now.prompt_limit, "up to {:,} tokens fit in memory"),
    ]
    rows = [[name, form.format(value)] for name, value, form in figures if value is not None]
    return [*rows, ["requests", f"{now.requests.running} running, {now.requests.waiting} waiting"]]


def _rank_row(rank: RankReport) -> list[str]:
    memory, host = rank.memory, rank.host + (" (no answer)" if rank.reachable is False else "")
    sizes = map(gib, (memory.available_bytes, memory.low_water_bytes, memory.floor_bytes)) if memory else ["-"] * 3
    return [str(rank.rank), host, str(rank.pid or "-"), *sizes]
