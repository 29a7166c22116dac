"""`recipes`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sparkgap.cli import options
from sparkgap.cli.specs import read_recipe, why_built
from sparkgap.cli.terminal import TerminalUi
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.engines import ENGINES
from sparkgap.node.disk import write_whole
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.words import render


def recipes(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the recipe there, for editing")] = None,
    sparks: Annotated[int | None, typer.Option(min=1, help="Build a model's recipe for this many Sparks")] = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """List the catalog, or show one recipe with its settings."""
    if not recipe:
        if save:
            raise UsageError("--save needs a recipe to save.", fix="name a model or a catalog recipe before it.")
        entries = [_entry(loading.load(name), assignments or [], shown=False) for name in loading.catalog_names()]
        options.answer(as_json, _listing(entries), recipes=entries)
        return
    recipe_file = read_recipe(Request.of(recipe, assignments or []), sparks, dry=True)
    entry = _entry(recipe_file, assignments or [], shown=True)
    if save:
        entry["file"] = str(_save(recipe_file, save.expanduser().absolute(), TerminalUi(yes=yes)))
    text = f"Wrote {entry['file']}. Edit it, then give it to `sparkgap up`." if save else _details(entry)
    text += "\nIt has the recipe's own defaults, and not the values of --set." * bool(save and assignments)
    options.answer(as_json, f"{why_built(recipe_file)}\n\n{text}".strip(), recipes=[entry])


def _save(recipe_file: RecipeFile, path: Path, ui: TerminalUi) -> Path:
    if not recipe_file.is_ours:
        raise UsageError(f"{recipe_file.source} is a file already.", fix="edit it, or a copy of it.")
    if path.suffix.lower() in loading.FOREIGN or (path.exists() and not path.is_file()):
        raise UsageError(f"{path} cannot hold a TOML file.", fix="give --save a file's name that ends in .toml.")
    if path.exists() and not ui.confirm(f"Replace {path}?"):
        raise SparkgapError(f"{path} exists.", fix="name another file, or add --yes to replace it.")
    write_whole(path.resolve(), recipe_file.file.text)
    return path


def _entry(recipe_file: RecipeFile, assignments: list[str], *, shown: bool) -> dict[str, Any]:
    resolved = resolve_settings(recipe_file, request := Request.of(recipe_file.source, assignments))
    recipe = LaunchSpec.of(request, recipe_file).recipe if shown else recipe_file.recipe
    settings = {
        name: {"type": setting.kind, "default": setting.default, "choices": setting.choices, "help": setting.help}
        | {"tune": setting.tune, **resolved[name]._asdict()}
        for name, setting in recipe.all_settings.items()
    }
    return {
        "name": recipe_file.name,
        "title": recipe.name,
        "description": recipe.description or recipe_file.opening_comment,
        "engine": recipe.engine,
        "nodes": recipe.nodes,
        "model": recipe.model,
        "revision": recipe.model_revision,
        "image": recipe.docker_image,
        "source": recipe.source,
        "run_on": recipe.run_on,
        "file": "" if recipe_file.reasons else str(recipe_file.file.path),
        "reasons": list(recipe_file.reasons),
        "inputs": {name: each.url or f"{each.hub}@{each.revision or 'main'}" for name, each in recipe.inputs.items()},
        "repairs": ENGINES[recipe.engine].repairs_for(recipe),
        "settings": settings,
        "published": [speed.model_dump() for speed in recipe.published],
        "findings": [finding.model_dump() for finding in recipe_file.unsupported],
    }


def _listing(entries: list[dict[str, Any]]) -> str:
    rows = [[each["name"], each["engine"], str(each["nodes"]), each["description"]] for each in entries]
    return options.table([["NAME", "ENGINE", "NODES", "DESCRIPTION"], *rows])


def _details(entry: dict[str, Any]) -> str:
    about = [
        [key.replace("_", " "), str(value)]
        for key, value in entry.items()
        if value and not isinstance(value, list | dict)
    ]
    about += [[name.replace("_", " "), pin] for name, pin in entry["inputs"].items()]
    about += [["repairs", ", ".join(entry["repairs"])]] if entry["repairs"] else []
    for speed in entry["published"]:
        load = f"{speed['tokens']:,} tokens" if speed["kind"] == "prefill" else f"{speed['streams']} at once"
        about.append(["published", f"{speed['kind']}, {load}: {speed['tok_s']:g} tok/s ({speed['source']})"])
    about += [[each["severity"], f"{each['message']} Fix: {each['fix']}"] for each in entry["findings"]]
    rows = [["SETTING", "VALUE", "FROM", "MEANING"]]
    for name, each in entry["settings"].items():
        choices = f" [{' | '.join(render(one) or '(empty)' for one in each['choices'])}]" if each["choices"] else ""
        tried = f" (tune tries {', '.join(map(render, each['tune']))})" if each["tune"] else ""
        rows.append([name, render(each["value"]), each["origin"], each["help"] + choices + tried])
    return f"{options.table(about)}\n\n{options.table(rows)}"
