"""Gives a node the engine: an environment that it builds, or the image, which only the head pulls."""

import contextlib
import os
import tempfile
from asyncio.subprocess import DEVNULL, Process, create_subprocess_exec
from collections.abc import Sequence

from sparkgap.checks.rules.preparation import wrong_labels
from sparkgap.cluster import ssh
from sparkgap.cluster.copy_pool import CopyPool
from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import ProgressTask
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.node import images, own_images, software
from sparkgap.plan.jobs import Job
from sparkgap.plan.survey import Survey, image_alias


async def install(job: Job, context: JobContext) -> None:
    node, folder = context.nodes[job.node], context.plan.ranks[job.node].environment or ""
    with context.ui.step(f"Install the engine on the {node.name}") as task:
        await node.follow(task.say, software.build_environment, folder, context.plan.recipe.requirements)


async def build(job: Job, context: JobContext) -> None:
    survey, node = context.survey, context.nodes[job.node]
    runtime, dockerfile = survey.nodes[job.node].facts.runtime, survey.common.dockerfile
    with context.ui.step(f"Build {dockerfile} on the {node.name}") as task:
        await node.run(own_images.claim, runtime, [survey.recipe.docker_image])
        await node.follow(task.say, images.build, runtime, survey.recipe.docker_image, dockerfile)


async def pull(job: Job, context: JobContext) -> None:
    survey, node = context.survey, context.nodes[job.node]
    runtime, reference = survey.nodes[job.node].facts.runtime, survey.recipe.docker_image
    with context.ui.step(f"Pull {reference} on the {node.name}") as task:
        image = await node.follow(task.say, own_images.pull, runtime, reference)
    for finding in wrong_labels(survey.recipe, image.labels):
        if finding.id not in survey.common.waived:
            raise finding.as_error()


async def base_fingerprint(context: JobContext) -> str:
    """Returns that of the recipe's image on the head. It is empty if there is none, or only the one with mods."""
    survey, facts, reference = context.survey, context.survey.nodes[0].facts, context.survey.recipe.docker_image
    if not reference or survey.image(0)[1]:
        return facts.images[reference].fingerprint if reference in facts.images else ""
    return (await context.nodes[0].run(images.get, facts.runtime, reference)).fingerprint


async def _fingerprint(node: Node, survey: Survey, name: str) -> str:
    """Returns the fingerprint of the node's image of that name, or an empty one if it has none."""
    image = await node.run(images.find, survey.nodes[node.rank].facts.runtime, name)
    return image.fingerprint if image else ""


async def send(job: Job, context: JobContext) -> None:
    async with context.own_connection(0) as head, context.own_connection(job.node) as worker:
        with context.ui.step(f"Copy the image to {worker.name}") as task:
            await _send(context.survey, head, worker, context.pools[job.node], task)


async def _send(survey: Survey, head: Node, worker: Node, pool: CopyPool, task: ProgressTask) -> None:
    reference, name = survey.image_name, image_alias(survey.image_name)
    ours, theirs = survey.nodes[0].facts.runtime, survey.nodes[worker.rank].facts.runtime
    wanted, complaint = (await head.run(images.get, ours, reference)).fingerprint, ""
    untried = name + own_images.UNTRIED  # It gets its name only once it is known to be whole, even if this is cut off.
    await worker.run(own_images.claim, theirs, [name, untried])
    if await _fingerprint(worker, survey, reference) == wanted:
        await worker.run(images.tag, theirs, reference, name)
    elif await _fingerprint(worker, survey, name) != wanted:
        await head.run(images.tag, ours, reference, untried)
        async with pool.borrow() as own:
            complaint = await _pipe([ours, "save", untried], ssh.command(own.host, [theirs, "load"], own.route))
        complaint = f"{complaint}\n{await worker.run(images.rename_if_whole, theirs, untried, name)}".strip()
        is_published = reference == survey.recipe.docker_image and not survey.common.dockerfile
        if await _fingerprint(worker, survey, name) != wanted and is_published:
            # Some Docker releases save an image without the layers that it shares with another.
            with contextlib.suppress(NodeError):
                await worker.follow(task.say, own_images.pull, theirs, reference)
                await worker.run(images.tag, theirs, reference, name)
    if await _fingerprint(worker, survey, name) != wanted:
        raise SparkgapError(
            f"{worker.name}: {reference} could not be brought there with the head's layers.",
            detail=complaint,
            fix="check the free space there, and try again.",
        )


async def _pipe(source: Sequence[str], sink: Sequence[str]) -> str:
    """Runs `source | sink`, with no byte passing through this process. Returns the end of their standard error."""
    reading, writing = os.pipe()
    started: list[Process] = []
    with tempfile.TemporaryFile() as errors:
        try:
            with open(reading, "rb"), open(writing, "wb"):
                started.append(await create_subprocess_exec(*source, stdin=DEVNULL, stdout=writing, stderr=errors))
                started.append(await create_subprocess_exec(*sink, stdin=reading, stdout=DEVNULL, stderr=errors))
            await gather_or_cancel(process.wait() for process in started)
        finally:
            for process in (process for process in started if process.returncode is None):
                process.kill()
                await process.wait()
        errors.seek(0)
        return "\n".join(errors.read().decode(errors="replace").strip().splitlines()[-4:])
