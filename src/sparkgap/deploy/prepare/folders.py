"""Makes a derived folder on a node, or delivers the head's to a worker."""

import os
import tempfile
from importlib import metadata

from sparkgap.cluster.node import Node
from sparkgap.core.errors import SparkgapError
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.deploy.prepare.copies import CopySource
from sparkgap.deploy.prepare.engine import base_fingerprint
from sparkgap.node import derived, fetching, files, overlay, repack, steps
from sparkgap.node.partial import ModelFile
from sparkgap.plan.container import mountable
from sparkgap.plan.derived import PLUGIN_SOURCE, DerivedFolder, plugin_files
from sparkgap.plan.jobs import Deliver, Make
from sparkgap.recipes.placeholders import fill
from sparkgap.recipes.preparation import MODEL, OVERLAID, OVERLAY, Input, Step


async def make(job: Make, context: JobContext) -> None:
    survey, how = context.survey, job.derived.how
    folder, held = survey.folder(job.derived.name, job.rank, job.node), survey.nodes[job.node].sources
    title = f"{job.derived.title}{f' for rank {job.rank}' * job.derived.per_rank} on the {context.nodes[job.node].name}"
    async with context.step_locks[job.node], context.own_connection(job.node) as node:
        with context.ui.step(title) as task:
            if isinstance(how, Step) and how.repack_engram:
                shards, model = (survey.folder(name, job.rank, job.node) for name in (how.repack_engram, MODEL))
                await node.follow(task.say, repack.run, folder, shards, model, job.rank, len(survey.nodes))
            elif isinstance(how, Step):
                image = await base_fingerprint(context) if job.derived.by_image else ""
                await node.follow(task.say, steps.run, _step_spec(how, folder, job, context), image)
            elif isinstance(how, Input):
                await node.run(fetching.fetch, folder, how.url, how.file_name, how.sha256)
            elif job.derived.name == OVERLAID:
                names, file = [each.name for each in held[MODEL].files], held[OVERLAY].files[0].name
                stock, new = held[MODEL].folder, f"{held[OVERLAY].folder}/{file}"
                await node.follow(task.say, overlay.apply, folder, stock, names, new, whole=job.node == 0)
            else:
                await _pack_plugin(node, folder)


def _step_spec(step: Step, folder: str, job: Make, context: JobContext) -> steps.StepSpec:
    survey, rank, node, held = context.survey, job.rank, job.node, context.survey.nodes[job.node].sources
    values = survey.settings | {"rank": rank, "nodes": len(survey.nodes)} | survey.placeholders(rank, node)
    return steps.StepSpec(
        folder=folder,
        title=job.derived.title,
        start_from=[
            (survey.folder(name, rank, node), [file.name for file in held[name].files] if name in held else [])
            for name in job.derived.links_into
        ],
        run=[[fill(word, values) for word in command] for command in step.run],
        env={name: fill(text, values) for name, text in step.env.items()},
        makes=[fill(pattern, values) for pattern in step.makes],
        reads=[survey.folder(name, rank, node) for name in job.derived.needs],
        runtime=survey.nodes[node].facts.runtime,
        image=context.plan.ranks[node].local_image or "",
        mounts=mountable(survey.mounts(job.derived.needs, rank, node)),
    )


async def _pack_plugin(node: Node, folder: str) -> None:
    """Copies the package, with the metadata by which vLLM finds its entry point once it is on PYTHONPATH."""
    version = metadata.version("sparkgap")
    about = f"sparkgap_vllm-{version}.dist-info"
    texts = {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: sparkgap_vllm\nVersion: {version}\n",
        f"{about}/entry_points.txt": "[vllm.general_plugins]\nsparkgap = sparkgap_vllm:register\n",
    }
    names = [str(path.relative_to(PLUGIN_SOURCE.parent)) for path in plugin_files()]
    await node.run(derived.assemble, folder, str(PLUGIN_SOURCE.parent), names, texts)


async def deliver(job: Deliver, context: JobContext) -> None:
    head, worker, name = context.nodes[0], context.nodes[job.node], job.derived.name
    ours, theirs = (context.survey.folder(name, job.node, node) for node in (0, job.node))
    if not (record := await head.run(derived.read_record, ours)):
        raise SparkgapError(f"head: {ours} was removed while it was needed.", fix="try again.")
    if not await worker.run(derived.made, {theirs: record.image}):  # The two may share that folder.
        absent = await worker.run(derived.begin_copy, theirs, record)
        await context.send_files(name, CopySource(ours), absent, job.node, theirs)
        await worker.run(derived.finish_copy, theirs, record)
    await _remove_heads_copy(job.derived, worker, context)


async def remove_delivered(context: JobContext) -> None:
    """Removes the head's copies of what workers have already. A run that was cut off may have left them."""
    survey = context.survey
    for worker in context.nodes[1:]:
        for folder in survey.derived_folders[worker.rank].values():
            if survey.folder(folder.name, worker.rank, worker.rank) in survey.nodes[worker.rank].made:
                await _remove_heads_copy(folder, worker, context)


async def _remove_heads_copy(folder: DerivedFolder, worker: Node, context: JobContext) -> None:
    """Removes it if only that worker ever reads the folder, and has a copy of its own."""
    ours, theirs = (context.survey.folder(folder.name, worker.rank, node) for node in (0, worker.rank))
    is_needed = any(folder.name in other.needs for other in context.survey.derived_folders[worker.rank].values())
    if not folder.per_rank or is_needed or not os.path.isdir(ours):
        return
    # Paths do not tell whether the two share a disk, but a new file does.
    with tempfile.NamedTemporaryFile(dir=ours, prefix=".") as probe:
        is_separate = await worker.run(files.missing, theirs, [ModelFile(os.path.basename(probe.name), 0)])
    if is_separate:
        await context.nodes[0].run(derived.remove, ours)


async def require_same_image(context: JobContext) -> None:
    """Raises if folders that count as finished were made by another image than the one that has just come."""
    survey, reference = context.survey, context.survey.recipe.docker_image
    if not reference or survey.image(0)[1]:
        return  # The survey has compared them.
    image = await base_fingerprint(context)
    for node, surveyed in zip(context.nodes, survey.nodes, strict=True):
        names = [name for name, each in survey.derived_folders[node.rank].items() if each.by_image]
        for folder in sorted({survey.folder(name, node.rank, node.rank) for name in names} & set(surveyed.made)):
            if (record := await node.run(derived.read_record, folder)) and record.image != image:
                cause = f"{node.name}: {folder} was made by an earlier build of {reference}."
                raise SparkgapError(cause, fix="run this command again; it then makes the folder anew.")
