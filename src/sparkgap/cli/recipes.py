"""`recipes`."""

from typing import Any

from sparkgap.cli import options
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.config.spec import LaunchSpec
from sparkgap.engines import ENGINES
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.words import render


def recipes(recipe: options.Recipe = None, assignments: options.Set = None, as_json: options.Json = False) -> None:
    """List the catalog, or show one recipe with its settings."""
    names = [recipe] if recipe else loading.catalog_names()
    entries = [_entry(loading.load(name), assignments or [], shown=bool(recipe)) for name in names]
    options.answer(as_json, _details(entries[0]) if recipe else _listing(entries), recipes=entries)


def _entry(recipe_file: RecipeFile, assignments: list[str], *, shown: bool) -> dict[str, Any]:
    resolved = resolve_settings(recipe_file, request := Request.of(recipe_file.source, assignments))
    recipe = LaunchSpec.of(request, recipe_file).recipe if shown else recipe_file.recipe
    settings = {
        name: {"type": setting.kind, "default": setting.default, "choices": setting.choices, "help": setting.help}
        | resolved[name]._asdict()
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
        "file": str(recipe_file.file.path),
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
        rows.append([name, render(each["value"]), each["origin"], each["help"] + choices])
    return f"{options.table(about)}\n\n{options.table(rows)}"
