"""Surveys the nodes, plans a launch and checks it. `check`, `prepare`, `up` and the dry run all start here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sparkgap.checks.report import CheckReport
from sparkgap.checks.rules.failures import NO_PLAN
from sparkgap.checks.run import run_checks
from sparkgap.cluster.node import Node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.deploy.survey import survey_nodes, survey_stock_sparks
from sparkgap.engines import ENGINES
from sparkgap.engines.command import Command
from sparkgap.plan.jobs import Job, find_jobs
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.plan.survey import Survey
from sparkgap.state.deployment import Deployment

# A dry run stores nothing and asks the hub only for lists. `check` goes on past whatever it can.
Purpose = Literal["launch", "dry run", "check"]


@dataclass(frozen=True)
class Assessment:
    nodes: Sequence[Node]  # none, if stock Sparks stand in for them
    survey: Survey
    plan: Plan
    jobs: list[Job]
    report: CheckReport


async def assess(
    spec: LaunchSpec, deployment: Deployment, nodes: Sequence[Node], purpose: Purpose, site_packages: Path | None = None
) -> Assessment:
    """Returns the survey, plan, jobs and findings, and changes no node. Raises if no plan can be made."""
    if nodes:
        survey = await survey_nodes(spec, deployment, nodes, dry=purpose != "launch")
    else:
        survey = await survey_stock_sparks(spec, deployment)
    try:
        plan, report = make_plan(survey), CheckReport()
    except SparkgapError as error:
        if purpose != "check":
            raise
        plan, report = _plan_as_written(survey, error), CheckReport([Finding.of(NO_PLAN, error)])
    jobs = find_jobs(survey, plan)
    report += await run_checks(survey, plan, jobs, nodes, dry=purpose == "dry run", site_packages=site_packages)
    if (memory := report.memory) and memory.available_bytes is not None:
        plan = plan.model_copy(update={"node_bytes": memory.rank_bytes * max(1, memory.ranks // len(plan.ranks))})
    found = Assessment(nodes, survey, plan, jobs, report)
    if nodes and any(finding.id == "disk-space" for finding in report.findings):
        from sparkgap.deploy.disk.room import with_what_could_go  # It needs much that a launch with room does not.

        return replace(found, report=await with_what_could_go(found))
    return found


def _plan_as_written(survey: Survey, error: SparkgapError) -> Plan:
    """Returns a plan to check, never to run. It lacks sparkgap's own flags, which may contradict the recipe's."""
    entrypoint = survey.recipe.entrypoint or [ENGINES[survey.recipe.engine].program(survey.recipe)]
    try:
        plan = make_plan(survey.with_recipe_keys(engine=Command.name, entrypoint=entrypoint))
    except SparkgapError:
        raise error from None
    return plan.model_copy(update={"recipe": survey.recipe})
