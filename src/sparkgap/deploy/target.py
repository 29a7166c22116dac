"""The running deployment as a target. The checks and the benchmark themselves know only a URL."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import Any

from sparkgap.cluster.node import connect, describe
from sparkgap.core.errors import NodeError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.results import Reference, Setup, decode_label, prefill_label
from sparkgap.measure.target import Deployment, NodeMemory, Target
from sparkgap.measure.verify.smoke import smoke_problem
from sparkgap.node.guard import GIB
from sparkgap.plan.launch import Plan
from sparkgap.recipes.recipe import PublishedSpeed
from sparkgap.recipes.setting import Common
from sparkgap.recipes.words import render
from sparkgap.state import deployment as state
from sparkgap.state import logs, status


def find_target(url: str | None) -> Target:
    """The deployment's key goes only to the deployment's own address."""
    if url and url != status.read()["endpoint"]:
        return Target(url)
    plan, now = status.serving()
    key = state.client_key(plan)
    context = status.usable_context(plan, now)
    return Target(now["endpoint"], key, now["model"] or "", context, _deployment(plan, now["launch"]))


async def smoke_warnings() -> list[str]:
    """What `up` should say about the server that it has just started."""
    target = await asyncio.to_thread(find_target, None)
    problem = "" if "answers" in target.deployment.known_limits else await smoke_problem(target)
    return [f"The server runs, but {problem}. `sparkgap verify --quick` says more."] if problem else []


def _deployment(plan: Plan, launch: str) -> Deployment:
    recipe = plan.recipe
    return Deployment(
        setup=_setup(plan),
        features=frozenset(recipe.features),
        known_limits=recipe.known_limits,
        expect_log=tuple(recipe.expect_log),
        published=tuple(map(_reference, recipe.published)),
        read_memory=_memory,
        read_clocks=lambda: asyncio.run(_clocks(plan.hosts)),
        read_log=lambda: (line.text for line in logs.Reader(launch).lines()),
    )


def _setup(plan: Plan) -> Setup:
    recipe = plan.recipe
    digest = hashlib.sha256(recipe.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:12]
    # Text settings are left out unless they are a choice among fixed words: one could hold a token.
    settings = {
        name: render(plan.settings[name])
        for name, setting in recipe.settings.items()
        if setting.tune or (name not in Common.model_fields and (setting.kind != "str" or setting.choices))
    }
    return Setup(
        engine=recipe.engine,
        recipe=plan.name,
        image=plan.ranks[0].image or "",
        revisions={"recipe": digest} | ({"model": plan.revision} if plan.revision else {}),
        settings=settings,
        nodes=tuple(describe(rank.rank, rank.host) for rank in plan.ranks),
    )


def _reference(speed: PublishedSpeed) -> Reference:
    # Others publish the length that their prompt came to, such as 4,113 for 4K.
    size = 1024 * round((speed.tokens or 0) / 1024)
    label = prefill_label(size) if speed.kind == "prefill" else decode_label(speed.kind, speed.streams)
    return Reference(label=label, tok_s=speed.tok_s, source=speed.source)


def _memory() -> list[NodeMemory]:
    def node(rank: dict[str, Any]) -> NodeMemory:
        available, low, floor = (rank["memory"][f"{name}_bytes"] for name in ("available", "low_water", "floor"))
        return NodeMemory(describe(rank["rank"], rank["host"]), available / GIB, (low or available) / GIB, floor / GIB)

    return [node(rank) for rank in status.read()["ranks"] if rank["memory"] and rank["memory"]["available_bytes"]]


async def _clocks(hosts: Sequence[str]) -> dict[str, int]:
    """A node that does not tell its clock is no reason to lose a result."""
    try:
        async with connect(hosts) as nodes:
            clocks = await gather_or_cancel(node.call("clocks") for node in nodes)
    except NodeError:
        return {}
    return {node.name: min(mhz) for node, mhz in zip(nodes, clocks, strict=True) if mhz}
