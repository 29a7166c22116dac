"""The command line. Each command parses its options, calls `deploy/` or `measure/`, and prints."""

import importlib.metadata
import io
import json
import os
import sys
from typing import Any

import typer

from sparkgap.cli.completion import rejoin_bash_words
from sparkgap.cli.help import Command, Group
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import printable

# For each panel of the help, its commands and their modules. Only the module of the command that runs is imported.
PANELS = {
    "Set up": {
        "init": "init",
        "config": "config",
        "recipes": "recipes",
        "check": "check",
        "prepare": "launch",
        "disk": "disk",
    },
    "Run": {"up": "up", "down": "down", "restart": "launch", "rollback": "launch", "service": "service"},
    "Use": {"status": "status", "logs": "logs", "explain": "explain", "report": "report", "chat": "chat"}
    | {"connect": "connect", "key": "keys", "requests": "requests"},
    "Measure": {"verify": "measure", "bench": "measure", "results": "results", "compare": "results", "tune": "tune"},
}
COMMANDS = {name: (panel, module) for panel, commands in PANELS.items() for name, module in commands.items()}
ANY_WORDS = {"ignore_unknown_options": True, "allow_extra_args": True}


def _needs_linux() -> None:
    """Does not run on this system."""
    raise SparkgapError("This command does not run on Windows.", fix="run it on the head, over SSH.")


class _LazyGroup(Group):
    _names_only = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = dict.fromkeys(COMMANDS, self)  # Typer lists these names, and suggests one for a misspelling.

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """Offers the commands without their help, for which each would have to be imported."""
        self._names_only = True
        return super().shell_complete(ctx, incomplete)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        if self._names_only:
            return Command(cmd_name)
        panel, module = COMMANDS[cmd_name]
        try:
            found = getattr(importlib.import_module(f"sparkgap.cli.{module}"), cmd_name)
        except ModuleNotFoundError as error:
            if error.name not in ("fcntl", "resource"):  # what Windows lacks
                raise
            found = _needs_linux
        holder = typer.Typer(add_completion=False, rich_markup_mode="markdown")
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=cmd_name, rich_help_panel=panel)
        else:
            holder.command(
                cmd_name,
                cls=Command,
                rich_help_panel=panel,
                context_settings=ANY_WORDS if found is _needs_linux else None,
            )(found)
        return typer.main.get_group(holder).commands[cmd_name]


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Print the version")) -> None:
    """Serve a large model from a few DGX Sparks, and keep it serving. Start with `sparkgap up`."""
    if version:
        print(f"sparkgap {importlib.metadata.version('sparkgap')}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of the user's text.
    rejoin_bash_words()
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
