"""Runs a launch's jobs, each as soon as those that it waits for are done. Large ones need the user's consent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from sparkgap.checks.run import check_engine_code
from sparkgap.cluster.node import describe
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.disk import needs
from sparkgap.deploy.prepare import engine, folders, mods, sources
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.plan import jobs
from sparkgap.plan.jobs import Job
from sparkgap.recipes.preparation import Step

ASK_FROM_BYTES = 10 * 10**9
HANDLERS: dict[type[Job], Callable[[Any, JobContext], Awaitable[None]]] = {
    jobs.Install: engine.install,
    jobs.PullImage: engine.pull,
    jobs.BuildImage: engine.build,
    jobs.ApplyMods: mods.apply,
    jobs.SendImage: engine.send,
    jobs.Download: sources.download,
    jobs.Copy: sources.copy,
    jobs.Make: folders.make,
    jobs.Deliver: folders.deliver,
}


def confirm_jobs(found: Assessment, ui: Ui, *, unattended: bool) -> None:
    """Shows new mods and large jobs, and raises unless the user agrees. `unattended` answers for the jobs."""
    mods.confirm(found.plan.mods, ui)
    if sum(job.size for job in found.jobs) < ASK_FROM_BYTES:
        return
    for rank, node in enumerate(found.survey.nodes):
        if own := [job for job in found.jobs if job.node == rank]:
            ui.note("\n  ".join([f"On the {describe(rank, node.host)}:", *(job.summary for job in own)]))
        for disks, here in jobs.by_filesystem(node.facts, own):
            needed = f"{'up to ' * any(job.size_is_a_bound for job in here)}{gib(sum(job.size for job in here))}"
            ui.note(f"  = {needed} of the {gib(disks[0].free_bytes)} free at {disks[0].folder}")
    if not ui.confirm("Go on?", unattended=unattended):
        raise SparkgapError("Nothing has been fetched.", fix="add --yes to agree to this work.")


async def prepare_nodes(found: Assessment, ui: Ui) -> None:
    """Does every job. What is quick to fail comes first: small files, the head's engine, and the checks of its code."""
    tasks: dict[Job, asyncio.Task[None]] = {}

    async def in_turn(job: Job) -> None:
        for earlier in job.after:
            await asyncio.shield(tasks[earlier])
        await HANDLERS[type(job)](job, context)

    async def run(batch: Iterable[Job]) -> None:
        tasks.update({job: asyncio.create_task(in_turn(job)) for job in batch if job not in tasks})
        await gather_or_cancel(tasks.values())

    if (plan := found.plan).revision and plan.revision != plan.recipe.model_revision:
        ui.note(f"The recipe does not pin {plan.recipe.model}; this machine keeps to {plan.revision}.")
    await needs.record(found)
    async with contextlib.aclosing(JobContext(found, ui)) as context:
        await folders.remove_delivered(context)
        await run(filter(_is_small, found.jobs))
        await run(job for job in found.jobs if isinstance(job, jobs.EngineJob) and job.node == 0)
        (await check_engine_code(found.survey, plan, found.nodes)).raise_errors(ui)
        await folders.require_same_image(context)
        await sources.verify(found.jobs, context)
        await run(found.jobs)


def _is_small(job: Job) -> bool:
    return isinstance(job, jobs.Make) and not job.derived.needs and not isinstance(job.derived.how, Step)
