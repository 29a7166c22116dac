"""`key`, and its commands for a key for each person."""

import contextlib
from dataclasses import asdict
from typing import Annotated

import typer

from sparkgap.cli import options
from sparkgap.cli.help import Command, Group
from sparkgap.core.errors import SparkgapError
from sparkgap.state import keys
from sparkgap.state.deployment import Deployment
from sparkgap.state.request_log import KeyUse, RequestLog

Name = Annotated[str, typer.Argument(help="Whose key it is, such as alice", show_default=False)]

key = typer.Typer(cls=Group)


@key.callback(invoke_without_command=True)
def _owners(context: typer.Context, as_json: options.Json = False) -> None:
    """Print your API key, or give each person a key of their own."""
    if context.invoked_subcommand is None:
        stored = keys.api_key()
        options.answer(as_json, stored, key=stored)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


@key.command(cls=Command)
def add(name: Name, as_json: options.Json = False) -> None:
    """Make a key and print it, this once. It works at once."""
    made = keys.add_key(name)
    options.answer(as_json, made, name=name, key=made)
    typer.echo(f"Give this key to {name}. Only its hash is stored, so it cannot be shown again.", err=True)
    _say_if_open()


@key.command(cls=Command)
def remove(name: Name, yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Remove a key, and end its open requests."""
    keys.remove_key(name)
    options.answer(as_json, f"Removed the key of {name}.", name=name, changed=True)
    _say_if_open()


@key.command("list", cls=Command)
def list_keys(as_json: options.Json = False) -> None:
    """Show each key's name, and how much it has been used."""
    try:
        uses = RequestLog(Deployment().folder).use_of_keys()
    except SparkgapError as error:
        typer.echo(f"The use is shown as 0. {error}", err=True)
        uses = [KeyUse(name) for name in (keys.OWNER, *keys.named_keys())]
    rows = [[use.name, f"{use.requests:,}", f"{use.prompt_tokens:,}", f"{use.completion_tokens:,}"] for use in uses]
    text = options.table([["NAME", "REQUESTS", "PROMPT TOKENS", "COMPLETION TOKENS"], *rows])
    options.answer(as_json, text, keys=[asdict(use) for use in uses])


def _say_if_open() -> None:
    with contextlib.suppress(SparkgapError):
        if (plan := (deployment := Deployment.find(None)).running_plan()) and not plan.common.needs_key:
            unset = " --unset api_key" if "api_key" in plan.request.overrides else ""
            which = f" --name {deployment.name}" if deployment.is_named else ""
            command = f"sparkgap config set api_key=on && sparkgap config apply{unset}{which}"
            fix = f"To ask for one, with no boot:\n  {command}"
            typer.echo(f"The running server also answers clients that have no key. {fix}", err=True)
