"""Asks the user about a recipe's mods, and applies them to the head's image."""

import asyncio
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sparkgap.config import mod_files
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.deploy.prepare.context import JobContext
from sparkgap.node import mods as node_mods
from sparkgap.node import own_images
from sparkgap.node.disk import own_folder, write_whole
from sparkgap.node.processes import run_by_systemd
from sparkgap.plan.container import gpu_options
from sparkgap.plan.jobs import Job
from sparkgap.plan.mods import staging_folder
from sparkgap.recipes.mod import BASE_LABEL, Mod

SHOWN_LINES, SHOWN_FILES = 60, 12


def confirm(mods: Sequence[Mod], ui: Ui) -> None:
    """Shows the mods whose content the user has not agreed to yet, and raises unless they do now."""
    agreed = own_folder("state") / "agreed-mods"
    if not (new := [mod for mod in mods if not (agreed / mod.content).exists()]):
        return
    ui.note("\n\n".join(map(_describe, new)))
    names = ", ".join(mod.name for mod in new)
    if run_by_systemd():  # The unit's --yes was given before they changed.
        raise SparkgapError(f"Nobody has agreed to these mods: {names}.", fix="run `sparkgap prepare` for this recipe.")
    if not ui.confirm("Run these as root in the recipe's containers, with the network?"):
        raise SparkgapError(f"These mods are new or changed, and have not run: {names}.", fix="add --yes to agree.")
    for mod in new:
        write_whole(agreed / mod.content, f"{mod.name}\n")


def _describe(mod: Mod) -> str:
    files = mod_files.read(mod.source) if mod.source else mod_files.ModFiles()
    lines = [f"{mod.name}, {'on every node at each start' if mod.at_start else 'once, for the image'}:"]
    if mod.source:
        more = f", and {len(files.names) - SHOWN_FILES} more" * (len(files.names) > SHOWN_FILES)
        lines.append(f"copies {mod.source} to {mod.dest}: {', '.join(files.names[:SHOWN_FILES])}{more}")
    script = (files.scripts.get("run.sh", "") if mod.is_script else mod.command).splitlines()
    lines += [f"| {line}" for line in (script[:SHOWN_LINES] if mod.is_script else script)]
    if mod.is_script and len(script) > SHOWN_LINES:
        lines.append(f"and {len(script) - SHOWN_LINES} more lines of run.sh")
    return "\n  ".join(lines)


async def apply(job: Job, context: JobContext) -> None:
    survey, head = context.survey, context.nodes[0]
    facts = survey.nodes[0].facts
    Path(facts.cache_folder).mkdir(parents=True, exist_ok=True)
    with (
        context.ui.step(f"Apply the mods on the {head.name}") as task,
        tempfile.TemporaryDirectory(prefix="mods-", dir=facts.cache_folder) as folder,
    ):
        steps = [await asyncio.to_thread(_step, mod, f"{folder}/{index}.tar") for index, mod in enumerate(survey.mods)]
        base, options = survey.recipe.docker_image, gpu_options(facts)
        await head.run(own_images.claim, facts.runtime, [survey.image_name])
        await head.follow(task.say, node_mods.apply, facts.runtime, base, options, steps, survey.image_name, BASE_LABEL)


def _step(mod: Mod, path: str) -> node_mods.ModStep:
    if mod.source:
        with tarfile.open(path, "w") as archive:
            if mod_files.read(mod.source, archive, staging_folder(mod) + mod.dest).digest != mod.files:
                cause = f"{mod.source} is no longer what you agreed to."
                raise SparkgapError(cause, fix="run `sparkgap up` with the recipe, which shows it and asks again.")
    command = "" if mod.at_start else mod.command
    return node_mods.ModStep(mod.name, path if mod.source else "", command, mod.env, mod.timeout_s)
