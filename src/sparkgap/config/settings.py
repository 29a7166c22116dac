"""The saved configuration, and the order in which it, the environment and the command line decide a setting."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sparkgap.config import loading
from sparkgap.config.request import PREFIX, Request, is_secret_setting
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.store import Format
from sparkgap.core.text import nearest, suggest
from sparkgap.core.tomlfile import TomlFile
from sparkgap.core.value import Value
from sparkgap.node.disk import own_folder
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar, Setting
from sparkgap.recipes.words import render


class Config(Value):
    settings: dict[str, Scalar] = {}
    recipes: dict[str, dict[str, Scalar]] = {}


CONFIG = Format("a configuration", Config.model_validate)


class ResolvedSetting(NamedTuple):
    value: Scalar
    origin: str  # `default`, `saved`, `--set` or a variable's name


def config_path() -> Path:
    return own_folder("config") / "config.toml"


def resolve_settings(recipe_file: RecipeFile, request: Request) -> dict[str, ResolvedSetting]:
    """Returns every setting's value for this recipe, and where it came from."""
    declared = recipe_file.recipe.all_settings
    resolved = {name: ResolvedSetting(each.parse(each.default), "default") for name, each in declared.items()}
    if resolved["api_key"].value == "off":  # A recipe may be someone else's, and only the user may open the server.
        resolved["api_key"] = ResolvedSetting("auto", "default")
    resolved |= {name: ResolvedSetting(value, "saved") for name, value in _saved(recipe_file, declared)}
    for name, text in request.environment.items():
        origin = PREFIX + name.upper()
        # A variable may be meant for another recipe, so only one that looks like a slip is refused.
        if name in declared or (nearest(name, declared, 0.75) and name not in _catalog_settings()):
            resolved[name] = ResolvedSetting(parse_setting(declared, name, text, origin), origin)
    for name, text in request.given.items():
        resolved[name] = ResolvedSetting(parse_setting(declared, name, text, "--set", UsageError), "--set")
    return resolved


def parse_setting(
    declared: Mapping[str, Setting], name: str, given: Scalar, origin: str, refusal: type[SparkgapError] = SparkgapError
) -> Scalar:
    if name not in declared:
        raise refusal(f"{origin}: unknown setting `{name}`.", fix=suggest(name, declared))
    try:
        return declared[name].parse(given)
    except ValueError as error:
        # Someone may take `api_key` for the place to put a key.
        shown = "that" if is_secret_setting(name) else repr(render(given)[:80])
        raise refusal(f"{origin}: `{name}` cannot be {shown}.", fix=f"{error}.", detail=declared[name].help) from error


def _catalog_settings() -> set[str]:
    return {name for each in loading.catalog_names() for name in loading.load(each).recipe.all_settings}


def saved_config() -> Config:
    return TomlFile.read(config_path(), CONFIG).validate(Config) if config_path().exists() else Config()


def _saved(recipe_file: RecipeFile, declared: Mapping[str, Setting]) -> Iterator[tuple[str, Scalar]]:
    if not config_path().exists():
        return
    file = TomlFile.read(config_path(), CONFIG)
    config = file.validate(Config)
    shared = [name for name in config.settings if name in declared or name not in _catalog_settings()]
    own = config.recipes.get(recipe_file.name, {})
    for keys, given, which in [
        *((["settings", name], config.settings[name], []) for name in shared),
        *((["recipes", recipe_file.name, name], own[name], ["--recipe", recipe_file.name]) for name in own),
    ]:
        try:
            yield keys[-1], parse_setting(declared, keys[-1], given, "")
        except SparkgapError as error:
            remove = shlex.join(["sparkgap", "config", "unset", keys[-1], *which])
            raise SparkgapError(file.locate(keys) + error.cause, fix=f"{error.fix} `{remove}` removes it.") from error
