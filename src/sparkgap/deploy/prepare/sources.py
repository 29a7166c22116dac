"""Downloads a model or an input to the head, and copies it to the workers."""

from collections.abc import Callable
from pathlib import Path

from sparkgap.checkpoint import hub
from sparkgap.core.errors import SparkgapError
from sparkgap.core.rpc import Listener
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.node import files
from sparkgap.node.partial import REPLACED, ModelFile
from sparkgap.plan.jobs import Copy, Download
from sparkgap.recipes.preparation import MODEL


async def download(job: Download, context: JobContext) -> None:
    checkpoint, source = context.survey.sources[job.source], context.sources[job.source]
    if needed := await _needed(job, context, on_verified=source.finished):
        with context.ui.step(f"Download {checkpoint.model}", sum(file.size for file in needed)) as task:
            listeners: dict[str, Listener] = {"bytes": task.advance, "waiting": task.say}
            listeners |= {"began": source.began, "finished": source.finished}
            await hub.download(checkpoint, needed, source.folder, listeners)


async def copy(job: Copy, context: JobContext) -> None:
    survey, node = context.survey, context.nodes[job.node]
    held = survey.nodes[job.node].sources[job.source]
    if not held.shared:
        if needed := await _needed(job, context):
            await context.send_files(_title(job.source), context.sources[job.source], needed, job.node, held.folder)
    elif absent := await node.run(files.missing, held.folder, held.missing):
        raise SparkgapError(
            f"{node.name}: it does not see {held.folder}/{absent[0].name}.",
            fix=f"mount the head's {survey.nodes[0].facts.hub_cache} at {survey.common.share} "
            "there, or empty the `share` setting.",
        )


def _title(source: str) -> str:
    return "the model" if source == MODEL else source


async def _needed(
    job: Download | Copy, context: JobContext, on_verified: Callable[[str], None] = lambda _: None
) -> list[ModelFile]:
    """Verifies the files that the node has, and returns those that are missing or damaged."""
    held, node_name = context.survey.nodes[job.node].sources[job.source], context.nodes[job.node].name
    needed = list(held.missing)

    def warn(name: str) -> None:
        context.ui.note(
            f"{node_name}: {name} does not have the hub's hash. When the hub's file is here, this one moves "
            f"to {Path(held.folder).parents[1] / REPLACED}. To serve edited files, use --set pack=FOLDER."
        )

    for name in held.altered:
        warn(name)
    if not held.unverified:
        return needed
    title = f"Verify {_title(job.source)} on the {node_name}"
    async with context.own_connection(job.node) as node:
        with context.ui.step(title, sum(file.size for file in held.unverified)) as task:
            for file in held.unverified:
                if await node.run(files.verify, held.folder, file):
                    on_verified(file.name)
                else:
                    warn(file.name)
                    needed.append(file)
                task.advance(file.size)
    return needed
