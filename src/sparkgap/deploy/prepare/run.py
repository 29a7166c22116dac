"""Does the jobs that a launch still needs, each as soon as those before it are done."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from sparkgap.checkpoint import hub
from sparkgap.checkpoint.files import ModelFile
from sparkgap.cluster.copy_pool import CopyPool
from sparkgap.cluster.node import Node, connected
from sparkgap.core.errors import SparkgapError
from sparkgap.core.progress import Progress
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.prepare import copies
from sparkgap.deploy.prepare import engine as engine_supply
from sparkgap.deploy.prepare import folders as making
from sparkgap.node.partial import REPLACED
from sparkgap.plan.derived import DerivedFolder
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey
from sparkgap.recipes.preparation import MODEL, Step


async def prepare(
    survey: Survey,
    plan: Plan,
    work: Sequence[Job],
    nodes: Sequence[Node],
    progress: Progress,
    check_engine: Callable[[], Awaitable[None]],
) -> None:
    """What is quick to fail comes first: small files, the head's engine and `check_engine`. Then all the rest."""
    preparation = _Preparation(survey, plan, nodes, progress)
    try:
        await preparation.do([job for job in work if _is_small(survey, job)])
        await preparation.do([job for job in work if job.gives_engine and job.node == 0])
        await check_engine()
        await preparation.do(work)
    finally:
        await asyncio.gather(*(lanes.close() for lanes in preparation.lanes))


def _is_small(survey: Survey, job: Job) -> bool:
    derived = survey.derived_folders[job.rank].get(job.name)
    return job.kind == "make" and derived is not None and not derived.needs and not isinstance(derived.how, Step)


class _Preparation:
    def __init__(self, survey: Survey, plan: Plan, nodes: Sequence[Node], progress: Progress) -> None:
        self.survey, self.plan, self.nodes, self.progress = survey, plan, nodes, progress
        self.lanes = [
            CopyPool(node.rank, node.host, [str(rail.address.ip) for rail in end.rails])
            for node, end in zip(nodes, survey.fabric.ports_by_rank, strict=True)
        ]
        self.feeds = {
            name: copies.CopySource(source_files.folder, [*source_files.missing, *source_files.unverified])
            for name, source_files in survey.nodes[0].sources.items()
        }
        # A step may take gigabytes of memory, so a node runs one at a time.
        self.one_step = [asyncio.Lock() for _ in nodes]
        self.tasks: dict[Job, asyncio.Task[None]] = {}

    async def do(self, work: Sequence[Job]) -> None:
        self.tasks |= {job: asyncio.create_task(self._in_turn(job)) for job in work if job not in self.tasks}
        await gather_or_cancel(self.tasks[job] for job in work)

    async def _in_turn(self, job: Job) -> None:
        for earlier in job.after:
            await asyncio.shield(self.tasks[earlier])
        node = self.nodes[job.node]
        match job.kind:
            case "install":
                await engine_supply.install(self.plan, node, self.progress)
            case "pull" | "build":
                await engine_supply.obtain_image(self.survey, node, self.progress)
            case "send image":
                async with self._own_connection(0) as head, self._own_connection(job.node) as own:
                    await engine_supply.send_image(self.survey, head, own, self.lanes[job.node], self.progress)
            case "download":
                await self._download(job.name)
            case "copy":
                await self._copy(job.name, node)
            case "make":
                await self._make(job, node)
            case "deliver":
                await self._deliver(job, node)

    def _own_connection(self, rank: int) -> AbstractAsyncContextManager[Node]:
        """A node answers one call at a time on each connection, and a step may take minutes."""
        return connected(rank, self.nodes[rank].host)

    def _called(self, name: str) -> str:
        return "the model" if name == MODEL else name

    async def _damaged(self, name: str, rank: int, on_good: Callable[[str], None]) -> list[ModelFile]:
        source_files, damaged = self.survey.nodes[rank].sources[name], []
        for altered in source_files.altered:
            self._tell_of_replacing(rank, source_files.folder, altered)
        if not source_files.unverified:
            return []
        title = f"Verify {self._called(name)} on the {self.nodes[rank].name}"
        async with self._own_connection(rank) as node:
            with self.progress.step(title, sum(file.size for file in source_files.unverified)) as step:
                for file in source_files.unverified:
                    if await node.call("verify_file", timeout_s=None, folder=source_files.folder, **file.model_dump()):
                        on_good(file.name)
                    else:
                        self._tell_of_replacing(rank, source_files.folder, file.name)
                        damaged.append(file)
                    step.advance(file.size)
        return damaged

    def _tell_of_replacing(self, rank: int, folder: str, name: str) -> None:
        self.progress.note(
            f"{self.nodes[rank].name}: {name} does not have the hub's hash. When the hub's file is here, this "
            f"one moves to {Path(folder).parents[1] / REPLACED}. To serve edited files, use --set pack=FOLDER."
        )

    async def _download(self, name: str) -> None:
        source, feed = self.survey.sources[name], self.feeds[name]
        if files := [*self.survey.nodes[0].sources[name].missing, *await self._damaged(name, 0, feed.finished)]:
            with self.progress.step(f"Download {source.model}", sum(file.size for file in files)) as step:
                listeners: hub.Listeners = {
                    "bytes": step.advance,
                    "waiting": step.say,
                    "began": feed.began,
                    "whole": feed.finished,
                }
                await hub.download(source, files, feed.folder, listeners)

    async def _copy(self, name: str, node: Node) -> None:
        source_files = self.survey.nodes[node.rank].sources[name]
        if source_files.shared:
            listed = [file.model_dump() for file in source_files.missing]
            if absent := await node.call("missing_files", folder=source_files.folder, files=listed):
                raise SparkgapError(
                    f"{node.name}: it does not see {source_files.folder}/{absent[0]}.",
                    fix=f"mount the head's {self.survey.nodes[0].facts.hub_cache} at {self.survey.extras.share} "
                    "there, or empty the `share` setting.",
                )
        elif files := [*source_files.missing, *await self._damaged(name, node.rank, lambda _: None)]:
            await self._send(self._called(name), self.feeds[name], files, node, source_files.folder)

    async def _send(self, what: str, feed: copies.CopySource, files: list[ModelFile], node: Node, folder: str) -> None:
        with self.progress.step(f"Copy {what} to {node.name}", sum(file.size for file in files)) as step:
            await copies.copy(feed, files, self.lanes[node.rank], folder, step)

    async def _make(self, job: Job, node: Node) -> None:
        derived = self.survey.derived_folders[job.rank][job.name]
        title = f"{derived.title}{f' for rank {job.rank}' * derived.per_rank} on the {node.name}"
        async with self.one_step[node.rank], self._own_connection(node.rank) as own:
            with self.progress.step(title) as step:
                await making.make(self.survey, self.plan, derived, job.rank, own, step, await self._image(derived))

    async def _image(self, derived: DerivedFolder) -> str:
        """The fingerprint of the head's image, if the product depends on it."""
        if not derived.by_image:
            return ""
        runtime, image = self.survey.nodes[0].facts.runtime, self.plan.recipe.docker_image
        return str((await self.nodes[0].call("image", runtime=runtime, image=image))["fingerprint"])

    async def _deliver(self, job: Job, node: Node) -> None:
        head, ours = self.nodes[0], self.survey.folder(job.name, job.rank, 0)
        theirs = self.survey.folder(job.name, job.rank, node.rank)
        record = await head.call("product_record", folder=ours)
        if await node.call("made", folders={theirs: record["image"]}):
            return  # The two share that folder.
        absent = set(await node.call("expect_product", timeout_s=None, folder=theirs, record=record))
        files = [ModelFile.model_validate(file) for file in record["files"] if file["name"] in absent]
        await self._send(job.name, copies.CopySource(ours), files, node, theirs)
        await node.call("finish_product", folder=theirs, record=record)
        made = self.survey.derived_folders[job.rank]
        if made[job.name].per_rank and not any(job.name in derived.needs for derived in made.values()):
            await head.call("remove_product", timeout_s=None, folder=ours)  # Only that worker ever reads it.
