"""Resolves every source of files that a launch names, and says where each node may keep it."""

import glob
import re
from fnmatch import fnmatch
from pathlib import Path

from sparkgap.checkpoint import hub
from sparkgap.checkpoint.files import Checkpoint, from_file, from_folder, wanted
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import HubUnreachable, SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.node.facts import Facts
from sparkgap.node.files import SourceFiles
from sparkgap.node.partial import ModelFile
from sparkgap.plan.survey import Unlisted
from sparkgap.recipes.preparation import LAST_SHARD, MODEL, OVERLAY


async def resolve(spec: LaunchSpec, *, dry: bool) -> tuple[dict[str, Checkpoint], list[Unlisted]]:
    """The sources by name, and those that a dry run could not list."""
    recipe, common = spec.recipe, spec.common
    found: dict[str, Checkpoint] = {}
    on_hub = {name: (each.hub, each.revision, each.files) for name, each in recipe.inputs.items() if each.hub}
    if recipe.model.startswith("/"):
        found[MODEL] = from_folder(recipe.model, recipe.model_files)
    elif recipe.model:
        on_hub = {MODEL: (recipe.model, recipe.model_revision, recipe.model_files)} | on_hub
    if common.overlay.startswith("/"):
        found[OVERLAY] = from_file(Path(common.overlay))
    elif common.overlay:
        repository, _, rest = common.overlay.partition("@")
        revision, _, name = rest.partition("/")
        on_hub[OVERLAY] = repository, revision, [glob.escape(name)]
    unlisted: list[Unlisted] = []
    listed = await gather_or_cancel(_listed(*each, dry=dry, unlisted=unlisted) for each in on_hub.values())
    found |= dict(zip(on_hub, listed, strict=True))
    for name, each in recipe.inputs.items():
        _require_named_files(found.get(name), each.files)
    return found, sorted(unlisted)


async def _listed(model: str, revision: str, patterns: list[str], *, dry: bool, unlisted: list[Unlisted]) -> Checkpoint:
    try:
        return await hub.resolve(model, revision or "main", patterns, remember=not dry)
    except SparkgapError as error:
        # A proxy that refuses looks like a hub that refuses, and a dry run is useful either way.
        if not dry:
            raise
        unlisted.append(Unlisted(model, "" if isinstance(error, HubUnreachable) else error.cause))
        return Checkpoint(model=model, revision=revision or "main")


def _require_named_files(source: Checkpoint | None, patterns: list[str]) -> None:
    for pattern in patterns:
        if source and source.files and not wanted(source.files, [pattern]):
            cause = f"{source.model} has no file {pattern} at {source.revision}."
            raise SparkgapError(cause, fix="correct that input's `files` or `revision`.")


def places(spec: LaunchSpec, name: str, source: Checkpoint, rank: int, facts: Facts) -> list[SourceFiles]:
    """Where a node may have a source; the last is where it gets it otherwise."""
    recipe, share = spec.recipe, spec.common.share
    files = _for_worker(source.files, recipe.worker_shards) if rank and name == MODEL else source.files
    if not source.on_hub:
        folders = [str(Path(source.model)), *([source.copy_folder(facts.cache_folder)] if rank else [])]
        return [SourceFiles(folder, files) for folder in folders]
    if rank and share and not (name in recipe.inputs and recipe.inputs[name].local):
        return [SourceFiles(source.snapshot(share.rstrip("/")), files, shared=True)]
    return [SourceFiles(source.snapshot(facts.hub_cache), files)]


def _for_worker(files: list[ModelFile], patterns: list[str]) -> list[ModelFile]:
    def is_read(name: str) -> bool:
        if not patterns or not (numbered := re.search(r"-(\d+)-of-(\d+)\.safetensors$", name)):
            return True
        return (LAST_SHARD in patterns and int(numbered[1]) == int(numbered[2])) or any(
            fnmatch(name, p) for p in patterns
        )

    return [file for file in files if is_read(file.name)]
