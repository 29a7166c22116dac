"""`disk`, `disk prune` and `disk remove`."""

import shlex
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from sparkgap.cli import completion, options
from sparkgap.cli.help import Command, Group
from sparkgap.cli.terminal import TerminalUi
from sparkgap.cluster.node import HEAD, describe
from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import size_text
from sparkgap.deploy.disk import prune as deploy
from sparkgap.deploy.disk.launches import Why
from sparkgap.deploy.disk.prune import Choice, Scope
from sparkgap.deploy.disk.usage import Usage
from sparkgap.deploy.disk.verdicts import Item

WIDTH, NAME_WIDTH = 100, 58
REASONS: dict[Why, str] = {
    "running": "running",
    "boot": "served after a boot",
    "elsewhere": "another sparkgap's",
    "restart": "for restart",
    "rollback": "for rollback",
    "prepared": "prepared, not served yet",
    "default": "the default, not served yet",
    "past": "not removed yet",
}
Recipes = Annotated[
    list[str],
    typer.Argument(help="As `disk` names them, or as `up` takes them", autocompletion=completion.recipes_on_disk),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would be removed, and change nothing")]

disk = typer.Typer(cls=Group)


@disk.callback(invoke_without_command=True)
def _list(context: typer.Context, as_json: options.Json = False) -> None:
    """Show what sparkgap keeps on each node and what uses it, or remove what is no longer needed."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"as_json": as_json}}
        return
    usage = options.run(deploy.look())
    items = usage.items()
    free = sum(item.size for item in items if item.can_go)
    last = f"`sparkgap disk prune` would free {size_text(free)}." if free else "There is nothing to prune."
    text = "\n".join([*_lines(items, items, usage), last])
    options.answer(as_json, text, items=_fields(items, items, usage), prunable_bytes=free, warnings=_warn(usage))


@disk.command(cls=Command)
def prune(
    everything: Annotated[bool, typer.Option("--all", help="Keep only what runs, and what a boot would start")] = False,
    dry_run: DryRun = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Remove what no running or saved launch needs. It lists that first, and asks."""
    _run(Scope(everything=everything), dry_run, yes, as_json)


@disk.command(cls=Command)
def remove(
    recipes: Recipes,
    dry_run: DryRun = False,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Remove a stopped recipe's files, but none that another recipe uses. It lists them first, and asks."""
    _run(Scope(recipes), dry_run, yes, as_json)


def _run(scope: Scope, dry: bool, yes: bool, as_json: bool) -> None:
    ui = TerminalUi(yes=yes)

    def show(choice: Choice) -> None:
        # Of what stays, `prune` shows only what the user might have expected to go.
        notable = [item for item in choice.staying if scope.recipes or _is_notable(item)]
        lines = _lines([*choice.going, *notable], choice.items, choice.usage)
        saved = {each.recipe for item in choice.going for each in item.users if each.why in ("restart", "rollback")}
        lines += [f"`restart` or `rollback` would have to fetch the files of {name} again." for name in sorted(saved)]
        if lines:
            (ui.note if as_json else options.say)("\n".join(lines))

    choice = options.run(deploy.prune(scope, ui, show, dry=dry), "Interrupted. The same command finishes the job.")
    usage, size = choice.usage, sum(item.size for item in choice.going) if dry else choice.freed
    if not dry and (failures := [*(str(error) for error in usage.unread), *choice.left]):
        cause = f"Freed {size_text(size)}, but some things were left as they are."
        raise SparkgapError(cause, detail="\n".join(failures), fix="mend that, and run this again.")
    text = f"This would free {size_text(size)}. Nothing has been changed." if dry else f"Freed {size_text(size)}."
    gone, kept = (_fields(items, choice.items, usage) for items in (choice.going, choice.staying))
    fields = {"items": gone, "kept": kept, "warnings": _warn(usage)}
    changed = bool(choice.going) and not dry
    options.answer(
        as_json, text if choice.going else "There is nothing to remove.", **fields, bytes=size, changed=changed
    )


def _is_notable(item: Item) -> bool:
    if item.needed_by:
        return all(why in ("prepared", "default", "elsewhere") for _, why in item.needed_by)
    return item.kind not in ("logs", "results", "records")


def _warn(usage: Usage) -> list[str]:
    warnings = [*map(str, [*usage.problems, *usage.unread]), *usage.warnings]
    for warning in warnings:
        TerminalUi().note(f"Warning: {warning}")
    return warnings


def _kept(item: Item) -> str:
    return ", ".join(f"{recipe} ({REASONS[why]})" for recipe, why in item.needed_by) or item.held


def _command(item: Item, every: Sequence[Item], usage: Usage) -> str:
    """Returns how the owner can remove what sparkgap will not, unless a launch needs some of what that would take."""
    if not (words := item.command) or usage.problems:
        return ""
    if any(each.needed_by for each in every if (each.host, each.path) == (item.host, item.path)):
        return ""
    return shlex.join(words if item.host == HEAD else ["ssh", item.host, shlex.join(words)])


def _fields(items: Sequence[Item], every: Sequence[Item], usage: Usage) -> list[dict[str, object]]:
    return [
        {
            "host": item.host,
            "kind": item.kind,
            "path": item.path,
            "bytes": item.size,
            "used_by": [recipe for recipe, _ in item.needed_by],
            "recipes": sorted({launch.recipe for launch in item.users}),
            "last_used": item.last_used or None,
            "kept": _kept(item) or None,
            "remove_with": _command(item, every, usage) or None,
        }
        for item in items
    ]


def _heading(item: Item) -> str:
    if not item.can_go:
        return f"Kept for {_kept(item)}:" if item.needed_by else f"Kept, since {item.held}:"
    recipes = ", ".join(sorted({launch.recipe for launch in item.users}))
    return f"Can go, from {recipes}:" if recipes else "Can go:"


def _row(item: Item) -> str:
    name = item.path
    if item.kind == "model":
        name = Path(name).name.removeprefix("models--").replace("--", "/")
    elif item.kind in ("derived", "environment", "copy", "rehearsal", "unfinished"):
        name = Path(name).name
    if len(name) > NAME_WIDTH:
        name = f"{name[: NAME_WIDTH - 23]}...{name[-20:]}"
    day = time.strftime("%Y-%m-%d", time.localtime(item.last_used)) if item.last_used else ""
    return f"    {item.kind:<11}  {name:<{NAME_WIDTH}}  {size_text(item.size):>9}  {day}".rstrip()


def _lines(items: Sequence[Item], every: Sequence[Item], usage: Usage) -> list[str]:
    lines = []
    for host, found in usage.inventories.items():
        if not (own := sorted((item for item in items if item.host == host), key=lambda item: -item.size)):
            continue
        title = f"On the {describe(host != HEAD, host)}, with {size_text(found.free_bytes)} free"
        lines.append(f"{title:<{NAME_WIDTH + 18}} {'SIZE':>9}  LAST USED")
        # What launches need comes first, and what can go last, just above the total or the question.
        for heading in dict.fromkeys(map(_heading, sorted(own, key=lambda item: (item.can_go, not item.needed_by)))):
            group = [item for item in own if _heading(item) == heading]
            lines += textwrap.wrap(heading, WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            for item in group:
                lines.append(_row(item))
                if command := _command(item, every, usage):
                    lines.append(f"      To remove it yourself: {command}")
        lines.append("")
    return lines
