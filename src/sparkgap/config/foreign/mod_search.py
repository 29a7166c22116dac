"""Finds the folder of a mod, or of a hook's `copy`, where the recipe's own launcher would."""

import os
from collections.abc import Iterator
from pathlib import Path

from sparkgap.config.foreign.yamlfile import YamlFile
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.mod import Mod

REGISTRIES = ".sparkrun/registry.yaml"
CHECKOUT_MARKS = (".git", REGISTRIES, "run-recipe.py")


def find(mod: Mod, recipe: Path, mods_dir: str) -> Path:
    """Raises with the places where it was sought."""
    recipe = recipe.resolve()
    checkout = next((each for each in recipe.parents if any(os.path.exists(each / x) for x in CHECKOUT_MARKS)), None)
    roots = [recipe.parent, *filter(None, [checkout, Path(mods_dir).resolve() if mods_dir else None])]
    written = os.path.expanduser(mod.source)
    places = _places_of_mod(written, roots, recipe) if mod.is_script else (root / written for root in roots)
    sought = list(dict.fromkeys(places))
    for place in sought:
        if mod.is_script and (os.path.isfile(place / "run.sh") or (place.suffix == ".zip" and os.path.isfile(place))):
            return place.resolve()
        if not mod.is_script and os.path.isdir(place):
            return _copyable(place.resolve(), roots)
    what = f"the mod {mod.source}, a folder with a run.sh," if mod.is_script else f"the folder {mod.source}"
    raise SparkgapError(
        f"{what} was not found.",
        detail="\n".join(f"Sought in {place}" for place in sought),
        fix="clone the repository that has it, and add --set mods_dir=FOLDER.",
    )


def _places_of_mod(written: str, roots: list[Path], recipe: Path) -> Iterator[Path]:
    registry, _, rest = written[1:].partition("/") if written.startswith("@") else ("", "", written)
    name = rest.removeprefix("mods/")
    for root in roots:
        yield from (root / each for each in (rest, name, f"mods/{name}"))
        yield from (folder / name for folder in _registry_folders(root, registry, recipe))


def _registry_folders(root: Path, wanted: str, recipe: Path) -> list[Path]:
    """Returns the mod folders of the sparkrun registries in a checkout, those of the recipe's own registry first."""
    listed = YamlFile.parse(root / REGISTRIES).data.get("registries") if os.path.isfile(root / REGISTRIES) else []
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    entries.sort(key=lambda each: not recipe.is_relative_to(root / str(each.get("recipes"))))
    return [root / str(each["mods"]) for each in entries if each.get("mods") and wanted in ("", each.get("name"))]


def _copyable(folder: Path, roots: list[Path]) -> Path:
    """The container has the network, so a recipe must not name just any folder of this machine, such as ~/.ssh."""
    inside = [folder.relative_to(root).parts for root in roots if folder.is_relative_to(root)]
    if any(parts and not any(part.startswith(".") for part in parts) for parts in inside):
        return folder
    cause = f"{folder} is hidden, or not inside the recipe's folder, its checkout or `mods_dir`, so it is not copied."
    raise SparkgapError(cause, fix="if it is meant, add --set mods_dir=FOLDER with the folder that holds it.")
