"""Finds a recipe in the catalog or in a file, and refuses one that contradicts itself."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkgap.checks.finding import Finding
from sparkgap.engines import ENGINES
from sparkgap.errors import SparkgapError
from sparkgap.measure.bench.prompts import KINDS
from sparkgap.measure.verify import catalog as checks
from sparkgap.recipes.arguments import LAUNCH_NAMES, PLACEHOLDER, fill_argument
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Common, Scalar, parse_setting
from sparkgap.tomlfile import KeyPath, TomlFile, nearest, suggest

CATALOG = Path(__file__).parent / "catalog"
DEFAULT = "starter"
FOREIGN = (".yaml", ".yml")


@dataclass(frozen=True)
class RecipeFile:
    name: str
    recipe: Recipe
    file: TomlFile
    # What another launcher's recipe asks for that sparkgap does not do.
    obstacles: Sequence[Finding] = ()

    @classmethod
    def remembered(cls, name: str, recipe: Recipe) -> "RecipeFile":
        """A recipe from a stored launch, which has no file."""
        return cls(name, recipe, TomlFile(Path(name), "", {}))

    @property
    def source(self) -> str:
        """What to pass to `load` to read it again, from any folder and after an upgrade."""
        return self.name if self.file.path.parent == CATALOG else str(self.file.path.absolute())

    @property
    def opening_comment(self) -> str:
        """Launcher recipes keep their status there, such as BLOCKED."""
        lines = itertools.takewhile(lambda line: line.startswith("# "), self.file.text.splitlines())
        return " ".join(line[2:].strip() for line in lines)

    def arguments(self, values: dict[str, Scalar]) -> list[str]:
        filled = []
        for index, template in enumerate(self.recipe.args):
            try:
                filled.append(fill_argument(template, values))
            except ValueError as error:
                cause = f"this argument is not valid JSON: {template.strip()[:200]}"
                raise self.file.error(["args", index], cause, f"correct it: {error}.") from error
        return filled


def catalog_names() -> list[str]:
    return sorted(path.stem for path in CATALOG.glob("*.toml"))


def load(source: str) -> RecipeFile:
    path = CATALOG / f"{source}.toml" if source in catalog_names() else Path(source).expanduser()
    if not path.exists():
        if Path(f"{path}.toml").is_file():
            raise SparkgapError(f"`{source}` is not in the catalog.", fix=f"for the file, write {source}.toml.")
        if path.suffix in (".toml", *FOREIGN) or "/" in source:
            raise SparkgapError(f"{source}: no such file.", fix="check the path, or see `sparkgap recipes`.")
        raise SparkgapError(f"`{source}` is neither a catalog recipe nor a file.", fix=suggest(source, catalog_names()))
    if path.suffix.lower() in FOREIGN:
        from sparkgap.recipes import foreign  # it builds on this module

        return foreign.load(path)
    file = TomlFile.read(path)
    if misplaced := next((key for key in file.data if key in Common.model_fields), None):
        raise file.error([misplaced], f"`{misplaced}` is a setting, not a key.", "put it under [settings].")
    name = path.absolute().parent.name if path.name == "recipe.toml" else path.stem
    loaded = RecipeFile(name, file.validate(Recipe), file)
    for check in (_check_engine, _check_settings, _check_templates, _check_claims):
        check(loaded)
    return loaded


def _check_engine(loaded: RecipeFile) -> None:
    recipe, error = loaded.recipe, loaded.file.error
    if recipe.engine not in ENGINES:
        raise error(["engine"], f"unknown engine `{recipe.engine}`.", suggest(recipe.engine, ENGINES))
    if recipe.docker_image and recipe.requirements:
        raise error(["requirements"], "a container brings its own packages.", "drop `requirements` or `docker_image`.")
    if recipe.model_revision and recipe.model[:1] in ("", "/"):
        raise error(["model_revision"], "only a hub model has a revision.", "drop it, or set `model` to a hub id.")
    for key, cause, fix in ENGINES[recipe.engine].objections(recipe):
        raise error([key], cause, fix)


def _check_settings(loaded: RecipeFile) -> None:
    for name, setting in loaded.recipe.all_settings().items():
        if name in (*LAUNCH_NAMES, "home") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            fix = f"use lower-case letters, digits and `_`, and none of: home, {', '.join(LAUNCH_NAMES)}."
            raise loaded.file.error(["settings", name], f"`{name}` cannot name a setting.", fix)
        try:
            parse_setting(name, setting, setting.default)
        except ValueError as error:
            raise loaded.file.error(["settings", name], f"`{name}` has the wrong default.", f"{error}.") from error


def _check_templates(loaded: RecipeFile) -> None:
    recipe, error = loaded.recipe, loaded.file.error
    values = dict.fromkeys(LAUNCH_NAMES, 0) | {name: each.default for name, each in recipe.all_settings().items()}
    templates: list[tuple[KeyPath, str]] = [(["args", index], text) for index, text in enumerate(recipe.args)]
    for variable, text in recipe.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise error(["env", variable], f"`{variable}` cannot name a variable.", "use letters, digits and `_`.")
        templates.append((["env", variable], text))
    for keys, text in templates:
        for name in PLACEHOLDER.findall(text):
            if name not in values:
                raise error(keys, f"unknown placeholder `{{{name}}}`.", suggest(name, values))
            if name == "model" and not recipe.model:
                raise error(keys, "`{model}` is used, but the recipe has no model.", "set `model`.")
    used = {name for _, text in templates for name in PLACEHOLDER.findall(text)}
    for name in recipe.settings.keys() - used - Common.model_fields.keys():
        if meant := nearest(name, Common.model_fields, 0.75):
            raise error(["settings", name], f"nothing uses the setting `{name}`.", f"did you mean `{meant}`?")
    loaded.arguments(values)


def _check_claims(loaded: RecipeFile) -> None:
    """A misspelt name would promise nothing, in silence."""
    recipe, error = loaded.recipe, loaded.file.error
    for index, feature in enumerate(recipe.features):
        if feature not in checks.FEATURES:
            raise error(["features", index], f"unknown feature `{feature}`.", suggest(feature, sorted(checks.FEATURES)))
    for name in recipe.known_limits:
        if name not in checks.NAMES:
            raise error(["known_limits", name], f"`verify` has no check `{name}`.", suggest(name, checks.NAMES))
    for index, speed in enumerate(recipe.published):
        if speed.kind not in (kinds := [*KINDS, "prefill"]):
            raise error(["published", index, "kind"], f"unknown kind `{speed.kind}`.", suggest(speed.kind, kinds))
        if speed.kind == "prefill" and not speed.tokens:
            raise error(["published", index, "kind"], "a prefill speed needs its prompt's length.", "add `tokens`.")
