"""Runs every kind of rule on a planned launch."""

from collections.abc import Sequence
from pathlib import Path

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import make_memory_plan
from sparkgap.checks.report import CheckReport, apply_waivers
from sparkgap.checks.rules import fabric, failures, headers, host, memory, preparation, recipe
from sparkgap.cluster.node import Node
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey


async def run_checks(
    survey: Survey, plan: Plan, jobs: list[Job], nodes: Sequence[Node], dry: bool, site_packages: Path | None
) -> CheckReport:
    """Before anything is fetched. A dry run uses what is on the head already, and keeps nothing."""

    async def of_hosts() -> CheckReport:
        found = [*fabric.findings(survey), *preparation.findings(survey, plan, jobs)]
        return apply_waivers(survey, [*await host.findings(survey, plan, nodes), *found])

    async def of_model() -> CheckReport:
        contents, report = await headers.read(survey, dry)
        ctx = RecipeContext(survey, plan, contents)
        report += check_recipe(ctx)
        if site_packages or (nodes and survey.nodes[0].facts.engine_present):
            return report + await _probe(ctx, nodes, dry, site_packages)
        return report + CheckReport(unchecked=failures.engine_not_probed(survey.recipe))

    at_first = apply_waivers(survey, survey.recipe_file.unsupported, failures.files_not_listed(survey))
    return sum(await gather_or_cancel([of_hosts(), of_model()]), at_first)


def check_recipe(ctx: RecipeContext) -> CheckReport:
    """The rules that ask no machine anything, and the memory plan if the weights' sizes are known."""
    plan = make_memory_plan(ctx) if ctx.contents.complete else None
    found = recipe.findings(ctx) + (memory.findings(ctx, plan) if plan else [])
    return apply_waivers(ctx.survey, found) + CheckReport(memory=plan)


async def check_engine_code(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> CheckReport:
    """Once the head has the image or the environment, before the model is downloaded."""
    if survey.nodes[0].facts.engine_present:
        return CheckReport()  # `run_checks` has probed it.
    contents, _ = await headers.read(survey, dry=True)
    return await _probe(RecipeContext(survey, plan, contents), nodes)


async def _probe(ctx: RecipeContext, nodes: Sequence[Node], dry: bool = False, site: Path | None = None) -> CheckReport:
    from sparkgap.checks.rules import stack  # slow to import, and a run with --sparks has no use for it

    found = await stack.findings(ctx.survey, ctx.plan, nodes, ctx.contents, site_packages=site, cached_only=dry)
    return apply_waivers(ctx.survey, *found)
