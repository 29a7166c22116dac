"""The work of `check`. What stops `up` at once becomes a finding here, and the rest is still looked at."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap.checkpoint.files import from_file, from_folder
from sparkgap.checks.rules import preflight
from sparkgap.checks.run import Verdict, examine, judge
from sparkgap.cluster.node import Node, connect
from sparkgap.config.request import Request
from sparkgap.config.spec import Wish
from sparkgap.core.errors import NodeError, SparkgapError, UsageError
from sparkgap.core.finding import Finding
from sparkgap.core.tasks import together
from sparkgap.deploy.survey import hang_up_if_idle, imagine, read_facts, survey, surveyed
from sparkgap.engines import ENGINES
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.plan.survey import Site, Survey
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile

STOCK = Verdict(unchecked=["the nodes: stock Sparks stand in for them."])


@dataclass(frozen=True)
class Inquiry:
    verdict: Verdict
    survey: Survey | None = None
    plan: Plan | None = None
    imagined: bool = False  # the survey is of stock Sparks


def _stopped(name: str, error: SparkgapError) -> Verdict:
    return Verdict([Finding.of(name, error)])


async def inquire(
    request: Request, *, sparks: int | None = None, site_packages: Path | None = None, deep: bool = False
) -> Inquiry:
    wish, verdict = _wish(request)
    if not wish:
        return Inquiry(verdict + Verdict(unchecked=["the rest: it needs the recipe."]))
    if absent := _absent_overlay(wish):
        verdict += _stopped("no-plan", absent)
        wish = _without_overlay(wish)
    if absent := _absent_model(wish.loaded.recipe):
        verdict += _stopped("model-unavailable", absent)
        if wish.loaded.recipe.steps:  # What they make is named after the model's files.
            return Inquiry(verdict + Verdict(unchecked=["the rest: it needs the model."]))
        wish = replace(_without_overlay(wish), loaded=_changed(wish.loaded, model=""))
    async with contextlib.AsyncExitStack() as cleanup:
        nodes, reached = await _nodes(wish, sparks, cleanup)
        found, plan, planned = await _planned(wish, nodes)
        if nodes and not plan:  # The fault may be theirs, as when no link joins them.
            found, plan, again = await _planned(wish, nodes := [])
            further = Verdict([each for each in again.errors if each not in planned.errors])
            planned += further + STOCK if plan else further
        verdict += reached + planned
        if not (found and plan):
            return Inquiry(verdict + Verdict(unchecked=["the rest: it needs a plan."]))
        verdict += await examine(found, plan, nodes, site_packages=site_packages) + judge(found, _refusals(found))
        if deep:
            from sparkgap.checks.rules.deep import measure

            verdict += judge(found, *await measure(found, plan, nodes))
    return Inquiry(verdict, found, plan, imagined=not nodes)


def _wish(request: Request) -> tuple[Wish | None, Verdict]:
    """A recipe that its engine objects to, or whose claims are misspelt, can still be judged."""
    faults: list[SparkgapError] = []
    try:
        read = Wish.of(request, faults)
        recipe = read.loaded.recipe
        wish = read if recipe.engine != "command" or recipe.entrypoint or recipe.args else None
    except UsageError:
        raise
    except SparkgapError as error:
        wish, faults = None, [*faults, error]
    return wish, Verdict([Finding.of("recipe-invalid", fault) for fault in faults])


async def _planned(wish: Wish, nodes: Sequence[Node]) -> tuple[Survey | None, Plan | None, Verdict]:
    found = None
    try:
        found = await (survey(wish, nodes, dry=True) if nodes else imagine(wish, wish.loaded.recipe.nodes))
        return found, make_plan(found), Verdict()
    except SparkgapError as error:
        return found, _plan_as_written(found) if found else None, _stopped("no-plan", error)


def _plan_as_written(found: Survey) -> Plan | None:
    """With none of the flags that sparkgap adds, so that none can contradict the recipe's."""
    recipe = found.loaded.recipe
    entrypoint = recipe.entrypoint or [ENGINES[recipe.engine].program(recipe)]
    try:
        plan = make_plan(replace(found, loaded=_changed(found.loaded, engine="command", entrypoint=entrypoint)))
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


def _absent_overlay(wish: Wish) -> SparkgapError | None:
    try:
        if wish.extras.overlay.startswith("/"):
            from_file(Path(wish.extras.overlay))
    except SparkgapError as error:
        return error
    return None


def _without_overlay(wish: Wish) -> Wish:
    return replace(wish, settings=wish.settings | {"overlay": ""}) if wish.extras.overlay else wish


async def _nodes(wish: Wish, sparks: int | None, cleanup: contextlib.AsyncExitStack) -> tuple[list[Node], Verdict]:
    """Every node, if every one answers; else none, and why."""
    needed = wish.loaded.recipe.nodes
    if sparks:
        short = SparkgapError(
            f"{wish.loaded.name} needs {needed} nodes, not {sparks}.",
            fix=f"use --sparks {needed}, or a recipe for fewer; `sparkgap recipes` lists them.",
        )
        return [], _stopped("too-few-nodes", short) if sparks < needed else Verdict()
    try:
        hosts = wish.hosts
    except SparkgapError as error:
        return [], _stopped("too-few-nodes", error) + STOCK
    cleanup.callback(_hang_up, hosts[1:])
    nodes = await cleanup.enter_async_context(connect(hosts))
    silences = await asyncio.gather(*map(_silence, nodes))
    if not any(silences):
        return nodes, Verdict()
    answering = [node for node, silence in zip(nodes, silences, strict=True) if not silence]
    return [], Verdict([each for each in silences if each]) + await _first_look(wish, answering) + STOCK


async def _first_look(wish: Wish, nodes: Sequence[Node]) -> Verdict:
    """What some of the nodes show by themselves: their runtime, engine and memory."""
    try:
        facts = await together(read_facts(node, wish) for node in nodes)
    except NodeError:
        return Verdict()
    found = surveyed(wish, {}, [], [])
    sites = [(node.name, Site(node.host, each, {})) for node, each in zip(nodes, facts, strict=True)]
    return judge(found, [finding for name, site in sites for finding in preflight.of_node(found, name, site)])


async def _silence(node: Node) -> Finding | None:
    try:
        await node.call("missing_files", folder="/", files=[])
    except NodeError as error:
        return Finding.of("node-unreachable", error)
    return None


def _hang_up(workers: list[str]) -> None:
    with contextlib.suppress(SparkgapError):  # A damaged state file must not cost the findings.
        hang_up_if_idle(workers)


def _changed(loaded: RecipeFile, **keys: object) -> RecipeFile:
    return replace(loaded, recipe=loaded.recipe.model_copy(update=keys))
