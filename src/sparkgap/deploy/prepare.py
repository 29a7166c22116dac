"""Gives each node the engine and the model's files that it lacks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sparkgap.checkpoint import hub
from sparkgap.cluster.node import Node, together
from sparkgap.deploy.progress import Progress, Step
from sparkgap.errors import SparkgapError
from sparkgap.node.files import CHUNK_BYTES
from sparkgap.plan import Plan, Rank, Site, Survey


async def prepare(survey: Survey, plan: Plan, nodes: Sequence[Node], progress: Progress) -> None:
    lacking = [node for node in nodes if not survey.sites[node.rank].facts.engine_present]
    engines = [_install(node, plan, plan.ranks[node.rank], progress) for node in lacking]
    await together([*engines, _download(survey, progress)])
    source = Path(survey.sites[0].model_folder)
    await together(_copy(source, node, survey.sites[node.rank], progress) for node in nodes[1:])


async def _install(node: Node, plan: Plan, rank: Rank, progress: Progress) -> None:
    if rank.container:
        with progress.step(f"Pull {rank.image} on the {node.name}") as step:
            runtime = rank.container.runtime
            await node.call("pull_image", timeout_s=None, on_progress=step.say, runtime=runtime, image=rank.image)
    else:
        with progress.step(f"Install the engine on the {node.name}") as step:
            spec: dict[str, Any] = {"folder": rank.environment, "requirements": plan.recipe.requirements}
            await node.call("build_environment", timeout_s=None, on_progress=step.say, **spec)


async def _download(survey: Survey, progress: Progress) -> None:
    if survey.checkpoint and (files := survey.sites[0].missing):
        with progress.step(f"Download {survey.checkpoint.model}", sum(file.size for file in files)) as step:
            await hub.download(survey.checkpoint, files, step.advance)


async def _copy(source: Path, node: Node, site: Site, progress: Progress) -> None:
    if site.missing:
        with progress.step(f"Copy the model to {node.name}", sum(file.size for file in site.missing)) as step:
            for file in site.missing:
                chunks = _chunks(source / file.name, file.size, step)
                await node.call(
                    "receive_file", timeout_s=None, payload=chunks, folder=site.model_folder, **file.model_dump()
                )


def _chunks(path: Path, size: int, step: Step) -> Iterator[bytes]:
    with path.open("rb") as file:
        while left := size - file.tell():
            if not (chunk := file.read(min(left, CHUNK_BYTES))):
                raise SparkgapError(f"{path} shrank while it was being copied.", fix="try again.")
            yield chunk
            step.advance(len(chunk))
            # On a Spark, CUDA cannot take memory back from the page cache, which holds files in large pieces.
            if file.tell() % (64 * CHUNK_BYTES) == 0 or file.tell() == size:
                os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
