"""The work of `check`. What stops `up` at once becomes a finding here, and the rest is still looked at."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap.checkpoint.files import from_file, from_folder
from sparkgap.checks.rules import preflight
from sparkgap.checks.run import CheckReport, apply_waivers, run_checks
from sparkgap.cluster.node import Node, connect
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import NodeError, SparkgapError, UsageError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.deploy.survey import disconnect_if_idle, make_survey, read_facts, survey, survey_stock_sparks
from sparkgap.engines import ENGINES
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.plan.survey import NodeSurvey, Survey
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile

STOCK = CheckReport(unchecked=["the nodes: stock Sparks stand in for them."])


@dataclass(frozen=True)
class Inquiry:
    report: CheckReport
    survey: Survey | None = None
    plan: Plan | None = None
    imagined: bool = False  # the survey is of stock Sparks


def _stopped(name: str, error: SparkgapError) -> CheckReport:
    return CheckReport([Finding.of(name, error)])


async def inquire(
    request: Request, *, sparks: int | None = None, site_packages: Path | None = None, deep: bool = False
) -> Inquiry:
    spec, report = _spec(request)
    if not spec:
        return Inquiry(report + CheckReport(unchecked=["the rest: it needs the recipe."]))
    if absent := _absent_overlay(spec):
        report += _stopped("no-plan", absent)
        spec = _without_overlay(spec)
    if absent := _absent_model(spec.recipe):
        report += _stopped("model-unavailable", absent)
        if spec.recipe.steps:  # What they make is named after the model's files.
            return Inquiry(report + CheckReport(unchecked=["the rest: it needs the model."]))
        spec = replace(_without_overlay(spec), recipe_file=_changed(spec.recipe_file, model=""))
    async with contextlib.AsyncExitStack() as cleanup:
        nodes, reached = await _nodes(spec, sparks, cleanup)
        found, plan, planned = await _planned(spec, nodes)
        if nodes and not plan:  # The fault may be theirs, as when no link joins them.
            found, plan, again = await _planned(spec, nodes := [])
            further = CheckReport([each for each in again.errors if each not in planned.errors])
            planned += further + STOCK if plan else further
        report += reached + planned
        if not (found and plan):
            return Inquiry(report + CheckReport(unchecked=["the rest: it needs a plan."]))
        report += await run_checks(found, plan, nodes, site_packages=site_packages) + apply_waivers(
            found, _refusals(found)
        )
        if deep:
            from sparkgap.checks.rules.deep import measure

            report += apply_waivers(found, *await measure(found, plan, nodes))
    return Inquiry(report, found, plan, imagined=not nodes)


def _spec(request: Request) -> tuple[LaunchSpec | None, CheckReport]:
    """A recipe that its engine objects to, or whose claims are misspelt, can still be judged."""
    faults: list[SparkgapError] = []
    try:
        read = LaunchSpec.of(request, faults)
        recipe = read.recipe
        spec = read if recipe.engine != "command" or recipe.entrypoint or recipe.args else None
    except UsageError:
        raise
    except SparkgapError as error:
        spec, faults = None, [*faults, error]
    return spec, CheckReport([Finding.of("recipe-invalid", fault) for fault in faults])


async def _planned(spec: LaunchSpec, nodes: Sequence[Node]) -> tuple[Survey | None, Plan | None, CheckReport]:
    found = None
    try:
        found = await (survey(spec, nodes, dry=True) if nodes else survey_stock_sparks(spec, spec.recipe.nodes))
        return found, make_plan(found), CheckReport()
    except SparkgapError as error:
        return found, _plan_as_written(found) if found else None, _stopped("no-plan", error)


def _plan_as_written(found: Survey) -> Plan | None:
    """With none of the flags that sparkgap adds, so that none can contradict the recipe's."""
    recipe = found.recipe
    entrypoint = recipe.entrypoint or [ENGINES[recipe.engine].program(recipe)]
    try:
        plan = make_plan(
            replace(found, recipe_file=_changed(found.recipe_file, engine="command", entrypoint=entrypoint))
        )
    except SparkgapError:
        return None
    return plan.model_copy(update={"recipe": recipe})


def _refusals(found: Survey) -> Iterator[Finding]:
    """`up` would stop at these. They are no errors, since a proxy that refuses looks like a hub that does."""
    fix = "correct its name or revision; if it is private or gated, run `hf auth login`."
    for source in found.unlisted:
        if source.refusal:
            yield Finding(id="model-not-listed", severity="warning", message=source.refusal, fix=fix)


def _absent_model(recipe: Recipe) -> SparkgapError | None:
    try:
        if recipe.model.startswith("/"):
            from_folder(recipe.model, recipe.model_files)
    except SparkgapError as error:
        return error
    return None


def _absent_overlay(spec: LaunchSpec) -> SparkgapError | None:
    try:
        if spec.extras.overlay.startswith("/"):
            from_file(Path(spec.extras.overlay))
    except SparkgapError as error:
        return error
    return None


def _without_overlay(spec: LaunchSpec) -> LaunchSpec:
    return replace(spec, settings=spec.settings | {"overlay": ""}) if spec.extras.overlay else spec


async def _nodes(
    spec: LaunchSpec, sparks: int | None, cleanup: contextlib.AsyncExitStack
) -> tuple[list[Node], CheckReport]:
    """Every node, if every one answers; else none, and why."""
    needed = spec.recipe.nodes
    if sparks:
        short = SparkgapError(
            f"{spec.recipe_file.name} needs {needed} nodes, not {sparks}.",
            fix=f"use --sparks {needed}, or a recipe for fewer; `sparkgap recipes` lists them.",
        )
        return [], _stopped("too-few-nodes", short) if sparks < needed else CheckReport()
    try:
        hosts = spec.hosts
    except SparkgapError as error:
        return [], _stopped("too-few-nodes", error) + STOCK
    cleanup.callback(_hang_up, hosts[1:])
    nodes = await cleanup.enter_async_context(connect(hosts))
    silences = await asyncio.gather(*map(_silence, nodes))
    if not any(silences):
        return nodes, CheckReport()
    answering = [node for node, silence in zip(nodes, silences, strict=True) if not silence]
    return [], CheckReport([each for each in silences if each]) + await _first_look(spec, answering) + STOCK


async def _first_look(spec: LaunchSpec, nodes: Sequence[Node]) -> CheckReport:
    """What some of the nodes show by themselves: their runtime, engine and memory."""
    try:
        facts = await gather_or_cancel(read_facts(node, spec) for node in nodes)
    except NodeError:
        return CheckReport()
    found = make_survey(spec, {}, [], [])
    surveyed = [(node.name, NodeSurvey(node.host, each, {})) for node, each in zip(nodes, facts, strict=True)]
    return apply_waivers(
        found, [finding for name, surveyed in surveyed for finding in preflight.of_node(found, name, surveyed)]
    )


async def _silence(node: Node) -> Finding | None:
    try:
        await node.call("missing_files", folder="/", files=[])
    except NodeError as error:
        return Finding.of("node-unreachable", error)
    return None


def _hang_up(workers: list[str]) -> None:
    with contextlib.suppress(SparkgapError):  # A damaged state file must not cost the findings.
        disconnect_if_idle(workers)


def _changed(recipe_file: RecipeFile, **keys: object) -> RecipeFile:
    return replace(recipe_file, recipe=recipe_file.recipe.model_copy(update=keys))
