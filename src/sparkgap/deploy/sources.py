"""Resolves every source of files that a launch names, and says where each node may keep it."""

import glob
import re
from fnmatch import fnmatch
from pathlib import Path

from sparkgap.checkpoint import hub
from sparkgap.checkpoint.files import Checkpoint, from_file, from_folder, wanted
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.node.facts import Facts
from sparkgap.node.files import SourceFiles
from sparkgap.node.partial import ModelFile
from sparkgap.recipes.preparation import LAST_SHARD, MODEL, OVERLAY


async def resolve(
    spec: LaunchSpec, *, dry: bool, offline: bool = False
) -> tuple[dict[str, Checkpoint], dict[str, SparkgapError]]:
    """Returns the sources by name, and the error of each hub repository that a dry run could not list."""
    unlisted: dict[str, SparkgapError] = {}

    async def listed(model: str, revision: str, patterns: list[str]) -> Checkpoint:
        try:
            return await hub.resolve(model, revision or "main", patterns, remember=not dry, offline=offline)
        except SparkgapError as error:
            # A proxy that refuses looks like a hub that refuses, and a dry run is useful either way.
            if not dry:
                raise
            unlisted[model] = error
            return Checkpoint(model=model, revision=revision or "main")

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
    found |= dict(zip(on_hub, await gather_or_cancel(listed(*each) for each in on_hub.values()), strict=True))
    for name, each in recipe.inputs.items():
        for pattern in each.files:
            if (source := found.get(name)) and source.files and not wanted(source.files, [pattern]):
                cause = f"{source.model} has no file {pattern} at {source.revision}."
                raise SparkgapError(cause, fix="correct that input's `files` or `revision`.")
    return found, unlisted


def places(spec: LaunchSpec, name: str, source: Checkpoint, rank: int, facts: Facts) -> list[SourceFiles]:
    """Returns the folders in which a node may have a source. If none has it, it is fetched into the last."""
    recipe, share = spec.recipe, spec.common.share
    files = [file for file in source.files if not rank or name != MODEL or _worker_reads(file, recipe.worker_shards)]
    if not source.on_hub:
        folders = [str(Path(source.model)), *([source.copy_folder(facts.cache_folder)] if rank else [])]
        return [SourceFiles(folder, files) for folder in folders]
    if rank and share and not (name in recipe.inputs and recipe.inputs[name].local):
        return [SourceFiles(source.snapshot(share.rstrip("/")), files, shared=True)]
    return [SourceFiles(source.snapshot(facts.hub_cache), files)]


def _worker_reads(file: ModelFile, shards: list[str]) -> bool:
    """Tells whether a worker needs the file, given the patterns of the recipe's `worker_shards`."""
    if not shards or not (numbered := re.search(r"-(\d+)-of-(\d+)\.safetensors$", file.name)):
        return True
    is_last = int(numbered[1]) == int(numbered[2])
    return (is_last and LAST_SHARD in shards) or any(fnmatch(file.name, pattern) for pattern in shards)
