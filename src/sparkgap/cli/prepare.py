"""`prepare`, and the question that it and `up` ask before large work."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sparkgap.cli import options
from sparkgap.cli.terminal import TerminalUi
from sparkgap.core.errors import SparkgapError

if TYPE_CHECKING:
    from sparkgap.deploy.readying import Consent
    from sparkgap.plan.jobs import Job
    from sparkgap.plan.survey import Survey

ASK_FROM_BYTES = 10 * 10**9
INTERRUPTED = "Interrupted. Finished work is kept, and downloads go on from where they stopped."


def prepare(
    recipe: options.Recipe = None,
    assignments: options.Set = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Get a recipe's image, files and derived files onto every node, and start nothing."""
    from sparkgap.config.default import default_recipe
    from sparkgap.config.request import Request
    from sparkgap.config.spec import LaunchSpec
    from sparkgap.deploy import control

    spec, steps = (
        LaunchSpec.of(Request.of(recipe or default_recipe(assignments or []), assignments or [])),
        TerminalUi(),
    )
    work = options.run(control.prepare(spec, steps, consent(steps, yes=yes, needs_answer=True)), INTERRUPTED)
    if as_json:
        done = [{"rank": job.node, "job": job.summary, "bytes": job.size} for job in work]
        options.print_json({"recipe": spec.recipe_file.name, "changed": bool(work), "jobs": done})
    else:
        options.say(f"{spec.recipe_file.name} {'is' if work else 'was already'} prepared on every node.")


def consent(steps: TerminalUi, *, yes: bool, needs_answer: bool) -> "Consent":
    """With no terminal to ask in, the work goes on unless it `needs_answer`."""

    def ask(survey: "Survey", work: Sequence["Job"]) -> None:
        if sum(job.size for job in work) < ASK_FROM_BYTES:
            return
        steps.note(_bill(survey, work))
        if not (yes or options.agree("Go on?") or not (needs_answer or sys.stdin.isatty())):
            raise SparkgapError("Nothing has been fetched.", fix="add --yes to agree to this work.")

    return ask


def _bill(survey: "Survey", work: Sequence["Job"]) -> str:
    from sparkgap.cluster.node import describe
    from sparkgap.core.value import gib
    from sparkgap.plan.jobs import by_filesystem

    lines = []
    for rank, node in enumerate(survey.nodes):
        own = [job for job in work if job.node == rank]
        lines += [f"On the {describe(rank, node.host)}:"] if own else []
        lines += [f"  {job.summary}" for job in own]
        for disks, here in by_filesystem(node.facts, own):
            needed = f"{'up to ' * any(job.size_is_a_bound for job in here)}{gib(sum(job.size for job in here))}"
            lines.append(f"  = {needed} of the {gib(disks[0].free_bytes)} free at {disks[0].folder}")
    return "\n".join(lines)
