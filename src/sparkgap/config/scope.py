"""Decides for which recipes `init` saves a setting, and tells the user whom it reached."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from sparkgap.config import loading
from sparkgap.config.request import Request, parse_assignments
from sparkgap.config.settings import resolve_settings, saved_config
from sparkgap.config.spec import default_recipe
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.common import common_settings
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar
from sparkgap.recipes.words import render

FOR_ONE_RECIPE = ("image", "dockerfile", "pack", "overlay")
ByRecipe = dict[str, dict[str, Scalar]]


def sort_by_scope(assignments: list[str], launched: Iterable[str]) -> tuple[list[str], ByRecipe]:
    """Returns the assignments to save for every recipe, and the values to save for single ones.

    Those are the catalog's, and the user's own files among `launched`.
    """
    shared, own = [], ByRecipe()
    for name, text in parse_assignments(assignments).items():
        if name in FOR_ONE_RECIPE:
            takers = [loading.load(default_recipe(assignments))]
        elif name in common_settings():
            takers = []
        else:
            takers = [each for each in _readable(*loading.catalog_names(), *launched) if name in each.recipe.settings]
        refusals = []
        for recipe_file in takers:
            try:
                chosen = resolve_settings(recipe_file, Request(recipe=recipe_file.name, given={name: text}))
                own.setdefault(recipe_file.name, {})[name] = chosen[name].value
            except SparkgapError as error:
                refusals.append(error)
        if refusals and len(refusals) == len(takers):
            raise refusals[0]
        shared += [] if takers else [f"{name}={text}"]
    return shared, own


def _readable(*sources: str) -> Iterator[RecipeFile]:
    for source in dict.fromkeys(sources):
        with contextlib.suppress(SparkgapError):  # The file of an earlier launch may be gone.
            yield loading.load(source)


def describe_reach(shared: Mapping[str, Scalar], own: ByRecipe) -> str:
    """Names the recipes that got each of `own`, and those whose own saved value overrides one of `shared`."""
    lines = [
        f"`{name}` is saved for {', '.join(recipe for recipe in own if name in own[recipe])}."
        for name in dict.fromkeys(name for values in own.values() for name in values)
    ]
    if lines:
        lines.append("For another recipe file: sparkgap config set NAME=VALUE --recipe FILE")
    lines += [
        f"Warning: {recipe} keeps its own {name}={render(values[name])}, which `sparkgap config` lists."
        for recipe, values in saved_config().recipes.items()
        for name in shared
        if values.get(name, shared[name]) != shared[name]
    ]
    return "\n".join(lines)
