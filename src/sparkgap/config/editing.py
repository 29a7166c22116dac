"""Checks what `config set` and `config unset` are asked for, and turns it into edits of config.toml."""

from collections.abc import Iterable, Mapping, Sequence

from sparkgap.config.saving import Edits
from sparkgap.config.scope import FOR_ONE_RECIPE
from sparkgap.config.settings import parse_setting, saved_config
from sparkgap.config.spec import with_swaps
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import suggest
from sparkgap.recipes.common import common_settings
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar

Tables = dict[str | None, dict[str, Scalar]]


def saved_tables() -> Tables:
    """What config.toml holds, by recipe's name. None stands for every recipe."""
    config = saved_config()
    return dict([(None, config.settings), *config.recipes.items()])


def for_recipe(given: Mapping[str, str], recipe_file: RecipeFile) -> Tables:
    declared, tables = recipe_file.recipe.all_settings, saved_tables()
    values = {name: parse_setting(declared, name, text, recipe_file.name, UsageError) for name, text in given.items()}
    if values.keys() & FOR_ONE_RECIPE:  # These can contradict each other, or name a file that is not there.
        together = tables[None] | tables.get(recipe_file.name, {}) | values
        swaps = {name: str(together[name]) for name in FOR_ONE_RECIPE if name in together}
        with_swaps(recipe_file.recipe, recipe_file.recipe.common(swaps))
    return {recipe_file.name: values}


def for_any_recipe(given: Mapping[str, str], known: Sequence[RecipeFile], main: RecipeFile) -> tuple[Tables, list[str]]:
    """Returns each value for the recipes that it suits, and a note on each that refused one. `main` may not refuse."""
    tables: Tables = {}
    notes = []
    for name, text in given.items():
        if name in FOR_ONE_RECIPE:
            swaps = {each: given[each] for each in FOR_ONE_RECIPE if each in given}
            tables.setdefault(main.name, {}).update(for_recipe(swaps, main)[main.name])
            continue
        if name in common_settings():
            tables.setdefault(None, {})[name] = parse_setting(common_settings(), name, text, "config set", UsageError)
        takers = [each for each in known if name in each.recipe.own_settings]
        if not takers and name not in common_settings():
            fix = suggest(name, {other for each in known for other in each.recipe.all_settings})
            raise UsageError(
                f"No recipe has a setting `{name[:80]}`.", fix=f"{fix} For your own file, add --recipe FILE."
            )
        refusals = []
        for each in takers:
            try:
                value = for_recipe({name: text}, each)[each.name][name]
            except SparkgapError as error:
                # A common setting is saved for all, so a recipe that gives the name its own meaning reads it too.
                if each.name == main.name or name in common_settings():
                    error.fix += " To set it for another recipe alone, add --recipe."
                    raise
                refusals.append(error)
            else:
                if name not in common_settings():
                    tables.setdefault(each.name, {})[name] = value
        if refusals and len(refusals) == len(takers):
            raise refusals[0]
        notes += [f"Not saved for {error.cause} There {error.fix}" for error in refusals]
    return tables, notes


def removals(names: Iterable[str], recipe: str | None, main: str, valid: Iterable[str]) -> Edits:
    """Returns the edits that undo a `config set` with the same --recipe. A name in the file need not be a valid one."""
    tables, edits = saved_tables(), dict[str | None, dict[str, None]]()
    valid = {*valid, *(name for table in tables.values() for name in table)}
    for name in names:
        if name not in valid:
            start, equals, _ = name.partition("=")  # The value may be a secret.
            fix = "give only the name." if equals else suggest(name, valid)
            raise UsageError(f"There is no setting `{start[:80]}{equals}`.", fix=fix)
        if recipe:
            scopes: list[str | None] = [recipe]
        elif name in FOR_ONE_RECIPE:
            scopes = [None, main]
        else:
            scopes = [None] if name in common_settings() else list(tables)
        for scope in scopes:
            if name in tables.get(scope, {}):
                edits.setdefault(scope, {})[name] = None
    return edits
