"""Runs a launch's jobs, each as soon as those before it are done."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.prepare import engine, folders, sources
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.plan import jobs
from sparkgap.plan.jobs import Job
from sparkgap.recipes.preparation import Step

HANDLERS: dict[type[Job], Callable[[Any, JobContext], Awaitable[None]]] = {
    jobs.Install: engine.install,
    jobs.PullImage: engine.pull,
    jobs.BuildImage: engine.build,
    jobs.SendImage: engine.send,
    jobs.Download: sources.download,
    jobs.Copy: sources.copy,
    jobs.Make: folders.make,
    jobs.Deliver: folders.deliver,
}


async def fetch_engine(found: Assessment, ui: Ui) -> None:
    """Does what is quick to fail: first the small files, then the head's engine."""
    await _run(list(filter(_is_small, found.jobs)), found, ui)
    await _run(list(filter(_is_head_engine, found.jobs)), found, ui)


async def prepare_nodes(found: Assessment, ui: Ui) -> None:
    """Does the jobs that `fetch_engine` has left."""
    await _run([job for job in found.jobs if not (_is_small(job) or _is_head_engine(job))], found, ui)


def _is_small(job: Job) -> bool:
    return isinstance(job, jobs.Make) and not job.derived.needs and not isinstance(job.derived.how, Step)


def _is_head_engine(job: Job) -> bool:
    return isinstance(job, jobs.EngineJob) and job.node == 0


async def _run(batch: Sequence[Job], found: Assessment, ui: Ui) -> None:
    async def in_turn(job: Job) -> None:
        for earlier in tasks.keys() & job.after:
            await asyncio.shield(tasks[earlier])
        await HANDLERS[type(job)](job, context)

    async with contextlib.aclosing(JobContext(found, ui)) as context:
        tasks = {job: asyncio.create_task(in_turn(job)) for job in batch}
        await gather_or_cancel(tasks.values())
