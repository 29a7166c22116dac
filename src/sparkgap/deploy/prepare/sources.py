"""Verifies what the nodes have of a model or an input, downloads the rest to the head, and copies it on."""

from collections.abc import Sequence

from sparkgap.checkpoint import hub
from sparkgap.core.errors import SparkgapError
from sparkgap.core.rpc import Listener
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.node import files
from sparkgap.node.partial import REPLACED, ModelFile
from sparkgap.plan.jobs import Copy, Download, Job
from sparkgap.recipes.preparation import MODEL


async def download(job: Download, context: JobContext) -> None:
    checkpoint, source = context.survey.sources[job.source], context.sources[job.source]
    if needed := _needed(job, context):
        with context.ui.step(f"Download {checkpoint.model}", sum(file.size for file in needed)) as task:
            listeners: dict[str, Listener] = {"bytes": task.advance, "waiting": task.say}
            listeners |= {"began": source.began, "finished": source.finished}
            await hub.download(checkpoint, needed, source.folder, listeners)


async def copy(job: Copy, context: JobContext) -> None:
    survey, node = context.survey, context.nodes[job.node]
    held = survey.nodes[job.node].sources[job.source]
    if not held.shared:
        if needed := _needed(job, context):
            await context.send_files(_title(job.source), context.sources[job.source], needed, job.node, held.folder)
    elif absent := await node.run(files.missing, held.folder, held.missing):
        raise SparkgapError(
            f"{node.name}: it does not see {held.folder}/{absent[0].name}.",
            fix=f"mount the head's {survey.nodes[0].facts.hub_cache} at {survey.common.share} "
            "there, or empty the `share` setting.",
        )


def _title(source: str) -> str:
    return "the model" if source == MODEL else source


def _needed(job: Download | Copy, context: JobContext) -> list[ModelFile]:
    missing = context.survey.nodes[job.node].sources[job.source].missing
    return [*missing, *context.wrong_files[job.node, job.source]]


async def verify(jobs: Sequence[Job], context: JobContext) -> None:
    """Hashes the files that the nodes have already. Raises unless the user agrees to replace those that are wrong."""
    fetching = [job for job in jobs if isinstance(job, Download | Copy)]
    await gather_or_cancel(_verify(job, context) for job in fetching)
    lines = []
    for job in fetching:
        held, node = context.survey.nodes[job.node].sources[job.source], context.nodes[job.node]
        names = [*held.altered, *(file.name for file in context.wrong_files[job.node, job.source])]
        if not held.shared:
            lines += [f"{node.name}: {held.folder}/{name} does not have the hub's hash." for name in names]
    if not lines:
        return
    context.ui.note("\n".join([*lines, f"If replaced, each moves to {REPLACED} in its model's folder of the cache."]))
    if not context.ui.confirm("They were edited or damaged. Replace them with the hub's?"):
        raise SparkgapError(
            "Some files in the hub cache were edited or damaged. They have been left as they are.",
            fix="add --yes to take the hub's. To serve your edits, give their folder as --set pack=FOLDER.",
        )


async def _verify(job: Download | Copy, context: JobContext) -> None:
    held, wrong = context.survey.nodes[job.node].sources[job.source], list[ModelFile]()
    context.wrong_files[job.node, job.source] = wrong
    if not held.unverified:
        return
    title = f"Verify {_title(job.source)} on the {context.nodes[job.node].name}"
    async with context.own_connection(job.node) as node:
        with context.ui.step(title, sum(file.size for file in held.unverified)) as task:
            for file in held.unverified:
                if not await node.run(files.verify, held.folder, file):
                    wrong.append(file)
                elif job.node == 0:
                    context.sources[job.source].finished(file.name)
                task.advance(file.size)
