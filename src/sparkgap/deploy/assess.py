"""Surveys the nodes, plans a launch and checks it. `check`, `prepare`, `up` and the dry run all start here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sparkgap.checks.report import CheckReport
from sparkgap.checks.rules.failures import NO_PLAN
from sparkgap.checks.run import check_engine_code, run_checks
from sparkgap.cluster.node import Node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.ui import Ui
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
# Nodes that could not start a launch just now can still get ready for one, though never beside a live server.
WHEN_PREPARING: dict[str, Severity] = {"memory-available": "info", "cannot-listen": "info", "live-server": "error"}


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
    """Changes no node. Raises only if no plan can be made; everything else that is wrong is a finding."""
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
    return Assessment(nodes, survey, plan, jobs, report)


def _plan_as_written(survey: Survey, error: SparkgapError) -> Plan:
    """A plan to check, never to run: it lacks the flags that sparkgap adds, so none can contradict the recipe's."""
    entrypoint = survey.recipe.entrypoint or [ENGINES[survey.recipe.engine].program(survey.recipe)]
    try:
        plan = make_plan(survey.with_recipe_keys(engine=Command.name, entrypoint=entrypoint))
    except SparkgapError:
        raise error from None
    return plan.model_copy(update={"recipe": survey.recipe})


async def assess_for_launch(
    spec: LaunchSpec, deployment: Deployment, nodes: Sequence[Node], ui: Ui, *, only_preparing: bool = False
) -> Assessment:
    """`assess` as a step that the user sees. It shows the warnings, and raises the errors."""
    with ui.step("Check the machine" if len(nodes) == 1 else f"Check {len(nodes)} nodes"):
        found = await assess(spec, deployment, nodes, "launch")
        found.report.regraded(WHEN_PREPARING if only_preparing else {}).raise_errors(ui)
    if found.plan.revision and found.plan.revision != spec.recipe.model_revision:
        ui.note(f"The recipe does not pin {spec.recipe.model}; this machine keeps to {found.plan.revision}.")
    return found


async def check_engine(found: Assessment, ui: Ui) -> None:
    """Looks inside an engine that has only just arrived, before the model is downloaded."""
    (await check_engine_code(found.survey, found.plan, found.nodes)).raise_errors(ui)
