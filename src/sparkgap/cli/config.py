"""`config`: lists, saves, removes and applies settings."""

import shlex
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from sparkgap.cli import completion, options
from sparkgap.cli.help import Command, Group
from sparkgap.cli.specs import read_recipe
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config import editing
from sparkgap.config.request import PREFIX, Request
from sparkgap.config.saving import Edits, save_all
from sparkgap.config.settings import config_path
from sparkgap.config.spec import default_recipe
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.deploy import settings
from sparkgap.deploy.settings import Entry, Pending, shown
from sparkgap.recipes.common import ACCESS_SETTINGS
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar
from sparkgap.recipes.words import render


def _not_empty(recipe: str | None) -> str | None:
    """A script's unset variable must not turn a change for one recipe into a change for all."""
    if recipe == "":
        raise UsageError("--recipe is empty.", fix="name a recipe, or leave the option out for every recipe.")
    return recipe


RECIPE_HELP = "Only this one: a catalog name, a file, ORG/MODEL or a model's folder"
Recipe = Annotated[
    str | None,
    typer.Option(
        "--recipe", metavar="RECIPE", help=RECIPE_HELP, callback=_not_empty, autocompletion=completion.known_recipes
    ),
]

config = typer.Typer(cls=Group)


@config.callback(invoke_without_command=True)
def _list(context: typer.Context, recipe: Recipe = None, as_json: options.Json = False) -> None:
    """List the settings that differ from their defaults, or change them."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"recipe": recipe, "as_json": as_json}}
        return
    known = settings.known_recipes()
    found = settings.entries(known, _aimed_at(recipe, known) if recipe else None)
    rows = [[each.name, _text(each.value), each.recipe or "every recipe", _source(each)] for each in found]
    table = options.table([["SETTING", "VALUE", "FOR", "FROM"], *rows]) if rows else "Every setting has its default."
    pending, notes = _advice((), ())
    fields = {"config": str(config_path()), "settings": list(map(asdict, found)), "pending": list(map(asdict, pending))}
    options.answer(as_json, "\n".join([table, "", *notes]) if notes else table, **fields, notes=notes)


@config.command("set", cls=Command)
def set_values(
    assignments: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...", autocompletion=completion.assignments)],
    recipe: Recipe = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Check and save settings. If one is wrong, none is saved."""
    if not all("=" in text for text in assignments):  # Not quoted, since it may be a secret that lacks its name.
        raise UsageError("A setting has no value.", fix="write each as NAME=VALUE, with no space beside the `=`.")
    given = {name.strip(): value for name, _, value in (text.partition("=") for text in assignments)}
    known = settings.known_recipes()
    if recipe:
        _edit(editing.for_recipe(given, aimed := _aimed_at(recipe, known)), given, aimed.name, [], as_json)
    else:
        tables, notes = editing.for_any_recipe(given, known, _main(known))
        _edit(tables, given, None, notes, as_json)


@config.command(cls=Command)
def unset(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", autocompletion=completion.saved_names)],
    recipe: Recipe = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Remove saved settings, which then have their defaults."""
    known = settings.known_recipes()
    if recipe and recipe not in editing.saved_tables():  # A table can outlast its recipe's file.
        known = [_aimed_at(recipe, known)]
        recipe = known[0].name
    valid = {name for each in known for name in each.recipe.all_settings}
    edits = editing.removals(names, recipe, recipe or _main(known).name, valid)
    absent = [name for name in names if not any(name in values for values in edits.values())]
    _edit(edits, names, recipe, [f"{name} was not saved for {recipe or 'every recipe'}." for name in absent], as_json)


@config.command(cls=Command)
def apply(
    context: typer.Context,
    assignments: options.Set = None,
    unset: options.Unset = None,
    name: options.Name = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Give the running launch the saved settings. The model restarts only if one of them needs that."""
    from sparkgap.cli import launch  # slow to import

    if context.parent and context.parent.params["recipe"]:
        raise UsageError("`apply` acts on what runs, so it takes no --recipe.", fix="choose a deployment with --name.")
    deployment = launch.to_change(name)
    if not (plan := settings.launches().get(deployment)):
        fix = f"run `sparkgap {'restart' if deployment.last_plan() else 'up'}`, which reads the saved settings."
        raise SparkgapError("Nothing is running.", fix=deployment.advice(fix))
    spec = launch.amended_spec(deployment, None, assignments, unset or [])
    restart = settings.pending(deployment, plan, unset or [], assignments or []).restart
    try:
        launch.start(spec, deployment, yes, as_json, restart=restart, dropped=unset or [])
    except SparkgapError as error:
        if "--set " in error.fix:
            error.fix += " --set holds for this launch; to save the value, use `sparkgap config set` and apply again."
        raise
    tables = editing.saved_tables()
    saved = tables[None] | tables.get(spec.name, {})
    if overridden := [name for name in spec.request.overrides if name in saved]:
        for note in _advice(overridden, [spec.name])[1]:
            TerminalUi().note(note)


def _aimed_at(recipe: str, known: list[RecipeFile]) -> RecipeFile:
    """A recipe that has run here may be named as `config` lists it."""
    return next((each for each in known if each.name == recipe), None) or read_recipe(Request(recipe=recipe), dry=True)


def _main(known: list[RecipeFile]) -> RecipeFile:
    """The recipe that runs, or else the one that a bare `up` takes."""
    if running := next(iter(settings.launches().values()), None):
        return settings.recipe_of(running)
    try:
        return _aimed_at(default_recipe([]), known)
    except SparkgapError:  # A wrong value in the file, which this command may be about to mend.
        return _aimed_at("starter", known)


def _edit(edits: Edits, names: Collection[str], recipe: str | None, notes: list[str], as_json: bool) -> None:
    before = editing.saved_tables()
    save_all(edits)
    if scopes := [scope for scope, values in edits.items() if "api_key" in values]:
        settings.follow_key_setting(scopes)
    done, lines = [], []
    for scope, values in edits.items():
        for name, value in values.items():
            old = before.get(scope, {}).get(name)
            what = f"Removed {name}" if value is None else f"Saved {name}={_text(shown(name, value))}"
            was = "" if old is None or old == value else f" (was {_text(shown(name, old))})"
            lines.append(f"{what} for {scope or 'every recipe'}{was}.")
            now, source = (None, "default") if value is None else (shown(name, value), "saved")
            done.append({"name": name, "value": now, "source": source, "recipe": scope})
    after = editing.saved_tables()
    notes = [*notes, *_still_saved(after, edits, names, recipe)]
    if {"api_key", "host"} & {*names} and (after[None] | after.get(recipe, {})).get("api_key") == "off":
        notes.append("Warning: with api_key=off, anyone who can reach the server can use it, with no key.")
    pending, advice = _advice(names, [recipe] if recipe else after.keys() | edits.keys())
    fields = {"config": str(config_path()), "changed": before != after, "pending": list(map(asdict, pending))}
    options.answer(as_json, "\n".join([*lines, *notes, *advice]), **fields, settings=done, notes=notes + advice)


def _still_saved(tables: editing.Tables, edits: Edits, names: Collection[str], recipe: str | None) -> Iterator[str]:
    """Tells of the other saved values that a recipe gets in place of what the user has just asked for."""
    for name in names:
        if recipe and name not in tables.get(recipe, {}) and name in tables[None]:
            value = _text(shown(name, tables[None][name]))
            command = f"sparkgap config unset {name}"
            yield f"{recipe} has {name}={value}, which is saved for every recipe. To remove it: {command}"
        reached_all = not recipe and (name in edits.get(None, {}) or not any(name in each for each in edits.values()))
        for other, values in tables.items():
            if reached_all and other and name in values and values[name] != tables[None].get(name):
                command = shlex.join(["sparkgap", "config", "unset", name, "--recipe", other])
                yield f"{other} keeps its own {name}={_text(shown(name, values[name]))}. To remove it: {command}"


def _advice(names: Collection[str], scopes: Collection[str | None]) -> tuple[list[Pending], list[str]]:
    """Says what overrides these settings, and what it takes to bring each running launch up to date."""
    here = Request.of("", []).environment
    notes = [
        f"{PREFIX}{name.upper()} in this shell overrides {name}. To stop that: unset {PREFIX}{name.upper()}"
        for name in names
        if name in here
    ]
    found, running = [], settings.launches()
    for deployment, plan in running.items():
        concerned = names if None in scopes or plan.name in scopes else []
        kept = [name for name in concerned if name in plan.request.overrides and name not in here]
        try:
            pending = settings.pending(deployment, plan, kept)
        except SparkgapError as error:
            notes.append(f"{plan.name} could not start again: {error}")
            continue
        kept = [name for name in kept if name in pending.settings]
        notes += [f"The running launch was started with its own {name}, which overrides the file." for name in kept]
        if pending.settings:
            found.append(pending)
            cost = "with a restart of the model" if pending.restart else "at once, with no restart"
            notes.append(f"To apply {', '.join(pending.settings)} to {plan.name}, {cost}:\n  {pending.command}")
    if len(running) > 1 and all(each.is_named for each in running) and {*names} & {*ACCESS_SETTINGS}:
        notes.append("The models share a gateway, which keeps its address and key setting until `sparkgap down`.")
    elif names and not found and not notes:
        notes.append(
            "What runs needs no change." if running else "Nothing is running. `sparkgap up` reads the settings."
        )
    return found, notes


def _source(entry: Entry) -> str:
    whose = f" ({entry.deployment})" if entry.deployment not in (None, "default") else ""
    return entry.source + whose + ("" if entry.saved is None else f", over the saved {_text(entry.saved)}")


def _text(value: Scalar) -> str:
    return " ".join(render(value).split("\n")) or "(empty)"
