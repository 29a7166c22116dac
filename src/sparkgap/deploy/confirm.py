"""The questions that come before a running server is replaced, or much is fetched."""

from sparkgap.cluster.node import describe
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Assessment
from sparkgap.plan.jobs import by_filesystem
from sparkgap.plan.launch import Plan

ASK_FROM_BYTES = 10 * 10**9


def confirm_replacement(plan: Plan, running: Plan | None, ui: Ui) -> None:
    if not running:
        return
    changed = [name for name, value in plan.settings.items() if running.settings.get(name) != value]
    other = f" with another {', '.join(changed)}" if changed else " as its recipe and model were earlier"
    cause = f"{running.name} is already running{other if running.name == plan.name else ''}."
    if not ui.confirm(f"{cause} Replace it?"):
        raise SparkgapError(cause, fix="add --yes to replace it, or run `sparkgap down` first.")


def confirm_jobs(found: Assessment, ui: Ui, *, unattended: bool) -> None:
    """Lists large work and asks. `unattended` is the answer when there is no terminal."""
    if sum(job.size for job in found.jobs) < ASK_FROM_BYTES:
        return
    for rank, node in enumerate(found.survey.nodes):
        if jobs := [job for job in found.jobs if job.node == rank]:
            ui.note("\n  ".join([f"On the {describe(rank, node.host)}:", *(job.summary for job in jobs)]))
        for disks, here in by_filesystem(node.facts, jobs):
            needed = f"{'up to ' * any(job.size_is_a_bound for job in here)}{gib(sum(job.size for job in here))}"
            ui.note(f"  = {needed} of the {gib(disks[0].free_bytes)} free at {disks[0].folder}")
    if not ui.confirm("Go on?", unattended=unattended):
        raise SparkgapError("Nothing has been fetched.", fix="add --yes to agree to this work.")
