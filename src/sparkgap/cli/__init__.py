"""Parses, calls, prints. Commands import what they need when they run, so that each starts quickly."""

import json
import os
import sys
from collections.abc import Callable

import typer

from sparkgap.cli import (
    chat,
    check,
    connect,
    explain,
    init,
    launch,
    measure,
    observe,
    prepare,
    recipes,
    report,
    service,
    tune,
)
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Set up": [init.init, recipes.recipes, check.check, prepare.prepare],
    "Run": [launch.up, launch.down, launch.restart, launch.rollback],
    "Use": [observe.status, observe.logs, explain.explain, report.report, chat.chat, connect.connect, connect.key],
    "Measure": [measure.verify, measure.bench, measure.results, measure.compare, tune.tune],
}

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False, rich_markup_mode="markdown"
)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(service.app, name="service", rich_help_panel="Run")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sparkgap {version('sparkgap')}")
        raise typer.Exit


@app.callback()
def _root(_: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version")) -> None:
    """Serve a large model from a few DGX Sparks, and keep it serving. Start with `sparkgap up`."""


def main() -> None:
    # Typer would build every command's parser before it runs one.
    if named := [each for each in app.registered_commands if each.callback and each.callback.__name__ in sys.argv[1:2]]:
        app.registered_commands = named
    try:
        app(prog_name="sparkgap")
    except SparkgapError as error:
        _fail(error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(SparkgapError(f"head: {error}.", fix="check that file's permissions, and the free space beside it."))


def _fail(error: SparkgapError) -> None:
    print(printable(str(error)), file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": {"cause": error.cause, "detail": error.detail, "fix": error.fix}}))
    sys.exit(error.exit_status)
