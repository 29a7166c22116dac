"""Derived folders. Each is named by all that goes into it, so none is ever stale or made twice."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkgap.checkpoint.files import Checkpoint
from sparkgap.node import repack
from sparkgap.recipes.placeholders import PLACEHOLDER
from sparkgap.recipes.preparation import MODEL, OVERLAID, OVERLAY, PLUGIN, Input, Step
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Scalar

PLUGIN_SOURCE = Path(__file__).parents[2] / "sparkgap_vllm"


@dataclass(frozen=True)
class DerivedFolder:
    name: str
    title: str
    key: str
    how: Step | Input | None = None  # None for the two that are built in: the plugin, and the overlaid model
    needs: tuple[str, ...] = ()
    links_into: tuple[str, ...] = ()
    on_each_node: bool = False
    size: int = 0
    per_rank: bool = False
    by_image: bool = False  # The image's programs made it, or something that went into it.


def digest(*parts: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def derived_folders(
    recipe: Recipe, settings: Mapping[str, Scalar], sources: Mapping[str, Checkpoint], rank: int
) -> dict[str, DerivedFolder]:
    """Returns one rank's folders by name. Ranks share one unless its step, or a step before it, uses `{rank}`."""
    keys = {name: source_key(source) for name, source in sources.items()}
    found: dict[str, DerivedFolder] = {}
    if recipe.plugin:
        key = digest([(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in plugin_files()])
        found[PLUGIN] = DerivedFolder(PLUGIN, "Pack the vLLM plugin", key)
    for name, each in recipe.inputs.items():
        if each.url:
            key = digest(each.sha256 or each.url, each.file_name)
            found[name] = DerivedFolder(name, f"Fetch {each.url}", key, each)
    if OVERLAY in sources:
        key = digest(keys[MODEL], keys[OVERLAY])
        found[OVERLAID] = DerivedFolder(OVERLAID, "Apply the overlay", key, None, (MODEL, OVERLAY), (MODEL,), True)
    values = {**settings, "rank": rank, "nodes": recipe.nodes}
    for name in recipe.steps:
        found[name] = _of_step(name, recipe, values, keys, found)
    return found


def resolve_overlay(name: str, made: Mapping[str, DerivedFolder]) -> str:
    """Returns the name that a placeholder stands for: with an overlay, `{model}` is the overlaid model."""
    return OVERLAID if name == MODEL and OVERLAID in made else name


def _of_step(
    name: str, recipe: Recipe, values: Mapping[str, Scalar], sources: dict[str, str], earlier: dict[str, DerivedFolder]
) -> DerivedFolder:
    step, keys = recipe.steps[name], sources | {each: derived.key for each, derived in earlier.items()}
    placeholders = {each for text in step.templates for each in PLACEHOLDER.findall(text)} - {name}
    used = sorted(resolve_overlay(each, earlier) for each in placeholders)
    # Users' prepared folders are named by these very keys. A new key must be left out while it is empty.
    recipe_keys = {"start_from": step.start_from, "run": step.run, "env": step.env, "makes": step.makes}
    doing: dict[str, object] = {key: value for key, value in recipe_keys.items() if value}
    named_by = used
    if step.repack_engram:  # The tables decide their own columns, so another pack or overlay does not redo 100 GB.
        doing, named_by = {"repack_engram": repack.FORMAT}, [step.repack_engram, "rank", "nodes"]
    return DerivedFolder(
        name,
        step.title or f"Make {name}",
        digest(doing, step.run and recipe.docker_image, {each: keys.get(each) or values[each] for each in named_by}),
        step,
        needs=tuple(each for each in used if each in keys),
        links_into=tuple(resolve_overlay(each, earlier) for each in step.start_from),
        on_each_node=step.where == "each",
        size=int(step.size_gb * 1e9),
        per_rank="rank" in used or any(earlier[each].per_rank for each in used if each in earlier),
        by_image=bool(step.run) or any(earlier[each].by_image for each in used if each in earlier),
    )


def source_key(source: Checkpoint) -> str:
    """Digests a source, by its files' hashes if it has them, so that a new revision with those redoes nothing."""
    files = [(file.name, file.size, file.blob or file.modified or source.revision) for file in source.files]
    return digest(files if source.on_hub and files else [source.model, source.revision, files])


def plugin_files() -> list[Path]:
    return sorted(path for path in PLUGIN_SOURCE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
