"""Gives a node the engine: an environment that it builds, or the image, which only the head pulls."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from sparkgap.checks.rules.preparation import wrong_labels
from sparkgap.cluster import ssh
from sparkgap.cluster.copy_pool import CopyPool
from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.progress import Progress
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.plan import images
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey


async def install(plan: Plan, node: Node, progress: Progress) -> None:
    with progress.step(f"Install the engine on the {node.name}") as step:
        folder, requirements = plan.ranks[node.rank].environment, plan.recipe.requirements
        await node.call(
            "build_environment", timeout_s=None, on_progress=step.say, folder=folder, requirements=requirements
        )


async def obtain_image(survey: Survey, node: Node, progress: Progress) -> None:
    recipe, dockerfile = survey.recipe, survey.extras.dockerfile
    which: dict[str, Any] = {"runtime": survey.nodes[node.rank].facts.runtime, "image": recipe.docker_image}
    if dockerfile:
        with progress.step(f"Build {dockerfile} on the {node.name}") as step:
            await node.call("build_image", timeout_s=None, on_progress=step.say, dockerfile=dockerfile, **which)
        return
    with progress.step(f"Pull {recipe.docker_image} on the {node.name}") as step:
        await node.call("pull_image", timeout_s=None, on_progress=step.say, **which)
    labels = (await node.call("image", runtime=which["runtime"], image=which["image"]))["labels"]
    for finding in wrong_labels(recipe, labels):
        if finding.id not in survey.extras.waived:
            raise finding.as_error()


async def send_image(survey: Survey, head: Node, worker: Node, pool: CopyPool, progress: Progress) -> None:
    reference, name = survey.recipe.docker_image, images.alias(survey.recipe.docker_image)
    ours, theirs = survey.nodes[0].facts.runtime, survey.nodes[worker.rank].facts.runtime

    async def fingerprint(node: Node, runtime: str, image: str) -> str | None:
        found = await node.call("image", runtime=runtime, image=image)
        return str(found["fingerprint"]) if found else None

    with progress.step(f"Copy the image to {worker.name}") as step:
        wanted, complaint = await fingerprint(head, ours, reference), ""
        if await fingerprint(worker, theirs, reference) == wanted:
            await worker.call("tag_image", runtime=theirs, image=reference, name=name)
        elif await fingerprint(worker, theirs, name) != wanted:
            await head.call("tag_image", runtime=ours, image=reference, name=name)
            async with pool.one() as connection:
                complaint = await _pipe(
                    [ours, "save", name], ssh.command(connection.host, [theirs, "load"], connection.route)
                )
            if await fingerprint(worker, theirs, name) != wanted and not survey.extras.dockerfile:
                # Some Docker releases save an image without the layers that it shares with another.
                with contextlib.suppress(NodeError):
                    await worker.call(
                        "pull_image", timeout_s=None, on_progress=step.say, runtime=theirs, image=reference
                    )
                    await worker.call("tag_image", runtime=theirs, image=reference, name=name)
        if await fingerprint(worker, theirs, name) != wanted:
            raise SparkgapError(
                f"{worker.name}: {reference} could not be brought there with the head's layers.",
                detail=complaint,
                fix="check the free space there, and try again.",
            )


async def _pipe(source: Sequence[str], sink: Sequence[str]) -> str:
    """`source | sink`, with no byte passing through this process. Returns the end of what they complained of."""
    reading, writing = os.pipe()
    started: list[asyncio.subprocess.Process] = []
    nothing = asyncio.subprocess.DEVNULL
    with tempfile.TemporaryFile() as complaints:
        try:
            with open(reading, "rb"), open(writing, "wb"):
                for argv, stdin, stdout in ((source, nothing, writing), (sink, reading, nothing)):
                    started.append(
                        await asyncio.create_subprocess_exec(*argv, stdin=stdin, stdout=stdout, stderr=complaints)
                    )
            await gather_or_cancel(process.wait() for process in started)
        finally:
            for process in (process for process in started if process.returncode is None):
                process.kill()
                await process.wait()
        complaints.seek(0)
        return "\n".join(complaints.read().decode(errors="replace").strip().splitlines()[-4:])
