"""`requests`."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.core.errors import UsageError
from sparkgap.core.text import suggest
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import ANONYMOUS
from sparkgap.state.request_log import LoggedRequest, RequestLog

ROWS_IN_A_TABLE = 50
POLL_S = 0.2
# Fixed widths, so that rows which come later line up.
ROW = "{:15}  {:12}  {:20}  {:>6}  {:>9}  {:>6}  {:>7}  {:>11}"


def requests(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new requests")] = False,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this key")] = None,
    last: Annotated[int | None, typer.Option(min=0, max=10**9, help="How many; default: 50, or all as JSON")] = None,
    as_json: options.Json = False,
) -> None:
    """Show the latest requests: whose, how long, how much was cached, and how soon the reply began."""
    log = RequestLog(Deployment().folder)
    if key is not None and key not in (known := {ANONYMOUS, *log.totals(), *(use.name for use in log.use_of_keys())}):
        raise UsageError(f"There is no key named `{key}`.", fix=suggest(key, known))
    if last is None and not as_json:
        last = ROWS_IN_A_TABLE
    if as_json and not follow:
        return options.print_json(requests=[vars(each) for each in log.requests(key, last=last).values()])
    row = ROW + "  {}" if Deployment().others() else ROW  # With one model, its name would tell nothing.
    if not as_json:
        options.say(row.format("TIME", "KEY", "ROUTE", "STATUS", "PROMPT", "CACHED", "REPLY", "FIRST TOKEN", "MODEL"))
    with contextlib.suppress(KeyboardInterrupt):
        for batch in _following(log, key, last) if follow else [list(log.requests(key, last=last).values())]:
            if as_json:
                print(json.dumps({"requests": [vars(each) for each in batch]}), flush=True)
            elif batch:
                options.say("\n".join(row.format(*_cells(each)) for each in batch))


def _following(log: RequestLog, key: str | None, last: int | None) -> Iterator[list[LoggedRequest]]:
    """Yields the `last` requests, and from then on those that have ended since."""
    kept = log.requests(key, last=1 if last == 0 else last)
    yield list(kept.values()) if last != 0 else []
    seen = max(kept, default=0)
    while True:
        time.sleep(POLL_S)
        if max(log.requests(last=1), default=0) < seen:
            seen = 0  # A new log has begun.
        if new := log.requests(key, after=seen):
            seen = max(new)
            yield list(new.values())


def _cells(request: LoggedRequest) -> tuple[object, ...]:
    prompt, cached, reply = request.prompt_tokens, request.cached_tokens, request.completion_tokens
    return (
        time.strftime("%b %d %H:%M:%S", time.localtime(request.time)),
        request.key,
        request.route,
        request.status,
        "-" if prompt is None else f"{prompt:,}",
        f"{cached / prompt:.0%}" if prompt and cached is not None else "-",
        "-" if reply is None else f"{reply:,}",
        "-" if request.first_token_s is None else f"{request.first_token_s:.2f} s",
        request.model,
    )
