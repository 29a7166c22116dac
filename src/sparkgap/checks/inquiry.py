"""The work of `check`. What stops `up` at once becomes a finding here, and the rest is still looked at."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap.checkpoint.files import from_folder
from sparkgap.checks.examine import Verdict, examine, judge
from sparkgap.checks.finding import Finding
from sparkgap.cluster import ssh
from sparkgap.cluster.node import Node, connect
from sparkgap.config import Request
from sparkgap.deploy import state
from sparkgap.deploy.survey import Wish, imagine, survey
from sparkgap.errors import NodeError, SparkgapError, UsageError
from sparkgap.plan import Plan, Survey, make_plan
from sparkgap.recipes.recipe import Recipe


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
    try:
        wish = Wish.of(request)
    except UsageError:
        raise
    except SparkgapError as error:
        return Inquiry(_stopped("recipe-invalid", error) + Verdict(unchecked=["the rest: it needs the recipe."]))
    verdict = _model_folder(wish.loaded.recipe)
    if verdict.errors:
        if wish.loaded.recipe.steps or wish.extras.overlay:  # What they make is named after the model's files.
            return Inquiry(verdict + Verdict(unchecked=["the rest: it needs the model."]))
        wish = _without_model(wish)
    async with contextlib.AsyncExitStack() as cleanup:
        nodes, reached = await _nodes(wish, sparks, cleanup)
        verdict += reached
        try:
            found = await _survey(wish, nodes)
            plan = make_plan(found)
        except SparkgapError as error:
            return Inquiry(verdict + _stopped("no-plan", error) + Verdict(unchecked=["the rest: it needs a plan."]))
        verdict += await examine(found, plan, nodes, site_packages=site_packages)
        if deep:
            from sparkgap.checks.deep import measure

            verdict += judge(found, *await measure(found, plan, nodes))
    return Inquiry(verdict, found, plan, imagined=not nodes)


def _model_folder(recipe: Recipe) -> Verdict:
    try:
        if recipe.model.startswith("/"):
            from_folder(recipe.model, recipe.model_files)
    except SparkgapError as error:
        return _stopped("model-unavailable", error)
    return Verdict()


async def _nodes(wish: Wish, sparks: int | None, cleanup: contextlib.AsyncExitStack) -> tuple[list[Node], Verdict]:
    """Every node, if every one answers; else none, and why."""
    needed = wish.loaded.recipe.nodes
    if sparks:
        short = SparkgapError(
            f"{wish.loaded.name} needs {needed} nodes, not {sparks}.",
            fix=f"use --sparks {needed}, or a recipe for fewer; `sparkgap recipes` lists them.",
        )
        return [], _stopped("too-few-nodes", short) if sparks < needed else Verdict()
    stock = Verdict(unchecked=["the nodes: stock Sparks stand in for them."])
    try:
        hosts = wish.hosts
    except SparkgapError as error:
        return [], _stopped("too-few-nodes", error) + stock
    cleanup.callback(_hang_up, hosts[1:])
    nodes = await cleanup.enter_async_context(connect(hosts))
    silent = [finding for finding in await asyncio.gather(*map(_silence, nodes)) if finding]
    return ([], Verdict(silent) + stock) if silent else (nodes, Verdict())


async def _silence(node: Node) -> Finding | None:
    try:
        await node.call("missing_files", folder="/", files=[])
    except NodeError as error:
        return Finding.of("node-unreachable", error)
    return None


def _hang_up(workers: list[str]) -> None:
    """So that the next try logs in anew. A supervisor's connection stays."""
    with contextlib.suppress(SparkgapError):
        if not state.read().supervisor_pid:
            ssh.hang_up(workers)


async def _survey(wish: Wish, nodes: Sequence[Node]) -> Survey:
    return await (survey(wish, nodes, dry=True) if nodes else imagine(wish, wish.loaded.recipe.nodes))


def _without_model(wish: Wish) -> Wish:
    return replace(wish, loaded=replace(wish.loaded, recipe=wish.loaded.recipe.model_copy(update={"model": ""})))
