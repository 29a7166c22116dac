"""Finds a recipe in the catalog or in a file, and tells a model's name from a recipe's."""

import os
import re
import tomllib
from pathlib import Path

from sparkgap.config.validation import validate
from sparkgap.core.errors import SparkgapError
from sparkgap.core.text import suggest
from sparkgap.core.tomlfile import TomlFile
from sparkgap.recipes.common import reserved_settings
from sparkgap.recipes.recipe import RECIPE, Recipe
from sparkgap.recipes.recipe_file import CATALOG, RecipeFile
from sparkgap.recipes.words import REVISION

DEFAULT = "starter"
FOREIGN = (".yaml", ".yml")
# ORG/MODEL, perhaps with a revision, or the address of its page.
HUB_PAGE = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
HUB_MODEL = re.compile(rf"(?:{HUB_PAGE})?(\w[\w.-]*/\w[\w.-]*(?:@{REVISION})?)/?", re.ASCII)


def catalog_names() -> list[str]:
    return sorted(path.stem for path in CATALOG.glob("*.toml"))


def model_named(source: str) -> str:
    """Returns the hub model or the absolute folder that `source` names. Empty if it is meant as a recipe."""
    path = os.path.expanduser(source)
    if not source or source in catalog_names():
        return ""
    if os.path.isdir(path):
        return os.path.abspath(path)
    is_file = os.path.exists(path) or os.path.exists(f"{path}.toml") or source.lower().endswith((".toml", *FOREIGN))
    return found[1] if not is_file and (found := HUB_MODEL.fullmatch(source.strip())) else ""


def from_text(name: str, text: str) -> RecipeFile:
    """Reads a recipe that sparkgap has written itself."""
    file = TomlFile(Path(name), text, tomllib.loads(text))
    recipe_file = RecipeFile(name, file.validate(Recipe), file)
    for fault in validate(recipe_file):
        raise fault
    return recipe_file


def load(source: str, faults: list[SparkgapError] | None = None) -> RecipeFile:
    """Reads a catalog recipe or a file. Raises its first fault; given `faults`, it puts the lesser ones there."""
    path = CATALOG / f"{source}.toml" if source in catalog_names() else Path(source).expanduser()
    if not path.exists():
        if Path(f"{path}.toml").is_file():
            raise SparkgapError(f"`{source}` is not in the catalog.", fix=f"for the file, write {source}.toml.")
        if path.suffix in (".toml", *FOREIGN) or "/" in source:
            raise SparkgapError(f"{source}: no such file.", fix="check the path, or see `sparkgap recipes`.")
        fix = f"{suggest(source, catalog_names())} Name a model on Hugging Face in full, as ORG/MODEL."
        raise SparkgapError(f"`{source}` is neither a catalog recipe nor a file.", fix=fix)
    if path.suffix.lower() in FOREIGN:
        from sparkgap.config import foreign  # YAML is slow to import.

        return foreign.load(path)
    file = TomlFile.read(path, RECIPE)
    if misplaced := next((key for key in file.data if key in reserved_settings()), None):
        raise file.error([misplaced], f"`{misplaced}` is a setting, not a key.", "put it under [settings].")
    name = path.absolute().parent.name if path.name == "recipe.toml" else path.stem
    recipe_file = RecipeFile(name, file.validate(Recipe), file)
    for fault in validate(recipe_file):
        if faults is None:
            raise fault
        faults.append(fault)
    return recipe_file
