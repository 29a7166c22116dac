"""What several commands share: options, plain output and the event loop."""

import asyncio
import json
import signal
import time
from collections.abc import Coroutine
from typing import Annotated, Any, TypeVar

import typer
from pydantic_core import to_jsonable_python

from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable

T = TypeVar("T")

Recipe = Annotated[str | None, typer.Argument(help="A catalog name or a file", show_default=False)]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a setting; may be repeated")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer every question with yes")]


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2, default=to_jsonable_python), flush=True)


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def run(work: Coroutine[Any, Any, T], if_interrupted: str = "Interrupted.") -> T:
    """Run async work. Ctrl-C or SIGTERM cancels it once; after that its clean-up is left to finish."""

    async def interruptible() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(interruptible())
    except asyncio.CancelledError:
        raise SparkgapError(if_interrupted) from None
