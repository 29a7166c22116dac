"""What the shell offers for a recipe, a setting or a deployment. It reads local files, and contacts nothing."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from sparkgap.core.errors import SparkgapError

if TYPE_CHECKING:
    from sparkgap.recipes.setting import Setting

VALUE_OF = "_SPARKGAP_COMPLETE_VALUE_OF"


def rejoin_bash_words() -> None:
    """Bash cuts NAME=VALUE into three words, and replaces only the value, so its name is passed on in VALUE_OF."""
    if os.environ.get("_SPARKGAP_COMPLETE") != "complete_bash":
        return
    words = [*os.environ["COMP_WORDS"].split("\n"), ""][: int(os.environ["COMP_CWORD"]) + 1]
    *words, last = re.sub(r"\n([=:@])(?:\n(?=[^\n])|$)", r"\1", "\n".join(words)).split("\n")
    if last.startswith("--") and "=" in last:
        option, _, last = last.partition("=")
        words.append(option)
    if "=" in last:
        os.environ[VALUE_OF], _, last = last.partition("=")
    os.environ["COMP_WORDS"], os.environ["COMP_CWORD"] = "\n".join([*words, last]), str(len(words))


def recipes() -> list[str]:
    """With no match here, the shell offers files."""
    from sparkgap.recipes.recipe_file import CATALOG

    return sorted(path.stem for path in CATALOG.glob("*.toml"))


def known_recipes() -> list[str]:
    """The catalog, and the user's own recipes that have run here, which `config` and `disk` know by their names."""
    from sparkgap.state.deployment import Deployment

    names = set(recipes())
    for each in Deployment().all():
        with contextlib.suppress(SparkgapError, OSError):
            names.update(plan.name for plan in (*each.plans_that_worked(), each.last_plan()) if plan)
    return sorted(names)


def recipes_on_disk() -> list[str]:
    """Also those that were only prepared, or ran long ago."""
    from sparkgap.node import uses
    from sparkgap.state.deployment import Deployment

    recorded = [use.recipe for use in uses.read([])[0] if use.home == Deployment().owner]
    return sorted({*known_recipes(), *recorded})


def deployments() -> list[str]:
    from sparkgap.state.deployment import Deployment

    return [each.name for each in Deployment().all()]


def assignments(context: typer.Context, incomplete: str) -> list[str]:
    from sparkgap.recipes.words import render

    values: dict[str, list[str]] = {}
    for name, setting in _settings(context):
        offered = setting.choices or ([True, False] if setting.kind == "bool" else [])
        values[name] = [*values.get(name, []), *map(render, offered)]
    if name := os.environ.get(VALUE_OF, ""):
        return sorted({*values.get(name, [])})
    if "=" in incomplete:
        name = incomplete.partition("=")[0]
        return sorted({f"{name}={value}" for value in values.get(name, [])})
    names = sorted(name for name in values if name.startswith(incomplete))
    if len(names) != 1:
        return [f"{name}=" for name in names]
    # A shell puts a space after a sole match. With two, it stops at the `=`.
    return sorted({f"{names[0]}=", *(f"{names[0]}={value}" for value in values[names[0]] or ["VALUE"])})


def saved_names() -> list[str]:
    from sparkgap.config.settings import saved_config

    with contextlib.suppress(SparkgapError, OSError):
        config = saved_config()
        return sorted({name for table in (config.settings, *config.recipes.values()) for name in table})
    return []


def overrides(context: typer.Context) -> list[str]:
    from sparkgap.state.deployment import Deployment

    with contextlib.suppress(SparkgapError, OSError):
        if plan := Deployment.named(context.params.get("name")).last_plan():
            return sorted(plan.request.overrides)
    return []


def _settings(context: typer.Context) -> Iterator[tuple[str, "Setting"]]:
    """Those of the recipe on the command line, or else those of the catalog and of the last launch."""
    from sparkgap.config import loading
    from sparkgap.recipes.common import common_settings
    from sparkgap.state.deployment import Deployment

    yield from common_settings().items()
    # An option that lacks its value stops the parser before the arguments.
    named = context.params.get("recipe") or next(iter(context.args), None)
    with contextlib.suppress(SparkgapError, OSError):
        if named and not loading.model_named(named):
            yield from loading.load(named).recipe.own_settings.items()
            return
        for name in loading.catalog_names():
            yield from loading.load(name).recipe.own_settings.items()
        if plan := Deployment.named(context.params.get("name")).last_plan():
            yield from plan.recipe.own_settings.items()
