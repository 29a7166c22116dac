"""A whole rehearsal: the launch as it was asked for, and after a failure the recipe's fallbacks."""

import contextlib
import shutil
from collections.abc import Sequence

from sparkgap.cluster.node import connect
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.beside import fit_in
from sparkgap.deploy.down import lock_for_launch
from sparkgap.deploy.prepare.run import confirm_jobs
from sparkgap.deploy.rehearsal.attempt import Attempt, engine_jobs
from sparkgap.deploy.rehearsal.outcome import Rehearsal, Result, assignments
from sparkgap.deploy.rehearsal.small import FOLDER
from sparkgap.deploy.survey import connect_to
from sparkgap.node import derived
from sparkgap.node.disk import own_folder
from sparkgap.recipes.fallback import Fallback
from sparkgap.recipes.setting import Scalar
from sparkgap.state.deployment import Deployment


async def rehearse(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> Rehearsal:
    """Rehearses what `deployment` would run. It asks before a large image or new mods, and saves nothing."""
    async with lock_for_launch(deployment, ui):
        spec = await fit_in(spec, deployment)
        async with connect_to(spec.hosts, deployment) as nodes:
            found = await assess(spec, deployment, nodes, "launch")
            return await rehearse_assessed(found, deployment, ui, agreed=False)


async def rehearse_assessed(found: Assessment, deployment: Deployment, ui: Ui, *, agreed: bool) -> Rehearsal:
    """For a caller that holds the lock. With `agreed`, the user has already agreed to the launch's jobs."""
    attempts: list[Attempt] = []

    async def attempt(settings: dict[str, Scalar]) -> Attempt:
        spec = found.survey.with_settings(settings)
        assessed = await assess(spec, deployment, found.nodes, "launch") if settings else found
        attempts.append(new := Attempt(assessed, deployment.rehearsal, ui))
        if await new.has_room():
            if settings or not agreed:
                confirm_jobs(engine_jobs(assessed), ui, unattended=not spec.recipe_file.is_ours)
            await new.run()
        return new

    try:
        first = best = await attempt(kept := dict[str, Scalar]())
        tried: list[Fallback] = []
        # A fallback is kept if it gets further. Another fault may lie there, for which all are tried anew.
        while best.failure and (fallback := _next_fallback(found.survey.with_settings(kept), best.failure.step, tried)):
            if not tried:
                ui.note(f"\nThe rehearsal failed at the step `{best.failure.step}`. {best.failure.error}\n")
            tried.append(fallback)
            ui.note(f"Trying again with {assignments(kept | fallback.settings)}.")
            if (new := await attempt(kept | fallback.settings)).reached > best.reached:
                best, kept, tried = new, kept | fallback.settings, []
    finally:
        await _remove(found.plan.hosts, {folder for each in attempts for folder in each.leftovers})
    return _outcome(first, best, kept)


def _next_fallback(spec: LaunchSpec, step: str, tried: Sequence[Fallback]) -> Fallback | None:
    declared = spec.recipe.all_settings
    for fallback in spec.recipe.fallbacks:
        changes = any(declared[name].parse(value) != spec.settings[name] for name, value in fallback.settings.items())
        replaces_users_image = "image" in fallback.settings and (spec.common.image or spec.common.dockerfile)
        if changes and not replaces_users_image and step in fallback.when and fallback not in tried:
            return fallback
    return None


def _outcome(first: Attempt, best: Attempt, settings: dict[str, Scalar]) -> Rehearsal:
    result: Result = "fail" if best.failure else "skip" if best.skipped else "pass"
    reason = best.skipped or str(first.failure.error if first.failure else "")
    return Rehearsal(result, reason, best.steps, settings, first.failure)


async def _remove(hosts: Sequence[str], leftovers: set[tuple[int, str]]) -> None:
    """On new connections, since Ctrl-C may have cut a call. What a silent node keeps is for `disk prune`."""
    async with connect(hosts) as nodes:
        for rank, folder in sorted(leftovers):
            with contextlib.suppress(NodeError):
                await nodes[rank].run(derived.remove, folder)
    shutil.rmtree(own_folder("cache") / FOLDER, ignore_errors=True)
