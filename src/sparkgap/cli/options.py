"""What several commands share: options, plain output and the event loop."""

import asyncio
import json
import signal
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic_core import to_jsonable_python

from sparkgap.cli import completion
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable

T = TypeVar("T")

Recipe = Annotated[
    str | None,
    typer.Argument(
        help="A catalog name, a file, ORG/MODEL or a model's folder",
        show_default=False,
        autocompletion=completion.recipes,
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Change a setting; may be repeated", autocompletion=completion.assignments
    ),
]
Unset = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Drop an earlier --set; may be repeated", autocompletion=completion.overrides),
]
Name = Annotated[
    str | None,
    typer.Option(
        "--name",
        metavar="NAME",
        help="Which deployment, where several models run at once",
        autocompletion=completion.deployments,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Answer every question with yes")]

Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="Ending in /v1; default: the running server")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="The model, where the server has several")]
KeyEnv = Annotated[str | None, typer.Option(metavar="VARIABLE", help="The environment variable with the server's key")]
Context = Annotated[str | None, typer.Option(metavar="TOKENS", help="Send no longer prompt than this, such as 128K")]

Kinds = Annotated[str | None, typer.Option(metavar="LIST", help="Of prose,code,structured,json,rewrite; or none")]
Streams = Annotated[str | None, typer.Option(metavar="LIST", help="Numbers of streams, such as 1,4,16")]
Prefill = Annotated[str | None, typer.Option(metavar="LIST", help="Prompt lengths, such as 4K,64K; or none")]
Prompts = Annotated[str | None, typer.Option(metavar="LIST", help="Split each prefill into this many prompts at once")]
Tokens = Annotated[int | None, typer.Option(min=8, max=32768, help="Tokens in each reply")]
Repeats = Annotated[int | None, typer.Option(min=1, max=100, help="Rounds; more of them show smaller differences")]

Markdown = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as Markdown")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one HTML file, with plots")]


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def print_json(**fields: object) -> None:
    print(json.dumps(fields, indent=2, default=lambda value: to_jsonable_python(value, fallback=str)), flush=True)


def answer(as_json: bool, text: str, /, **fields: object) -> None:
    """Prints a command's result: the fields as one JSON object, or else the text."""
    if as_json:
        print_json(**fields)
    else:
        say(text)


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def run(work: Coroutine[Any, Any, T], if_interrupted: str = "Interrupted.") -> T:
    """Runs async work. Ctrl-C or SIGTERM cancels it once; after that its clean-up is left to finish."""

    async def interruptible() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM) if sys.platform != "win32" else ():  # Its loop has no handlers.
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        return await task

    try:
        return asyncio.run(interruptible())
    except asyncio.CancelledError:
        raise SparkgapError(if_interrupted) from None
