"""The running deployment as a target. The checks and the benchmark themselves know only a URL."""

import asyncio
import hashlib
from collections.abc import Sequence

from pydantic_core import to_json

from sparkgap.cluster.node import connect, describe
from sparkgap.core.errors import NodeError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.measure.results import Setup
from sparkgap.measure.target import NodeMemory, ServerInfo, Target, as_reference
from sparkgap.measure.verify.smoke import smoke_problem
from sparkgap.node.guard import GIB
from sparkgap.node.host import read_gpus
from sparkgap.plan.launch import Plan
from sparkgap.recipes.words import render
from sparkgap.state import logs
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.status import read_status, serving, usable_context


def find_target(deployment: Deployment, url: str | None = None) -> Target:
    """Returns the running server, or else the one at `url`, which is never given the deployment's key."""
    if url and url != read_status(deployment).endpoint:
        return Target(url)
    plan, status = serving(deployment)
    info = ServerInfo(
        setup=_setup(plan),
        features=frozenset(plan.recipe.features),
        known_limits=plan.recipe.known_limits,
        reasoning_efforts=tuple(plan.recipe.reasoning_efforts),
        expect_log=tuple(plan.recipe.expect_log),
        published=tuple(map(as_reference, plan.recipe.published)),
        read_memory=lambda: _memory(deployment),
        read_clocks=lambda: asyncio.run(_clocks(plan.hosts)),
        read_log=lambda: (line.text for line in logs.Reader(deployment.launch(status.launch or "")).lines()),
    )
    return Target(f"{plan.url}/v1", client_key(plan), status.model or "", usable_context(plan, status), info)


async def smoke_warnings(deployment: Deployment) -> list[str]:
    """Returns what `up` should say about the server that it has just started."""
    target = await asyncio.to_thread(find_target, deployment)
    problem = "" if "answers" in target.deployment.known_limits else await smoke_problem(target)
    return [f"The server runs, but {problem}. `sparkgap verify --quick` says more."] if problem else []


def _setup(plan: Plan) -> Setup:
    recipe = plan.recipe
    digest = hashlib.sha256(to_json(recipe.as_written())).hexdigest()[:12]
    return Setup(
        engine=recipe.engine,
        recipe=plan.name,
        image=plan.ranks[0].image or "",
        revisions={"recipe": digest} | ({"model": plan.revision} if plan.revision else {}),
        settings={name: render(plan.settings[name]) for name in recipe.measurable_settings},
        nodes=tuple(describe(rank.rank, rank.host) for rank in plan.ranks),
    )


def _memory(deployment: Deployment) -> list[NodeMemory]:
    found = []
    for rank in read_status(deployment).ranks:
        if (memory := rank.memory) and memory.available_bytes:
            sizes = memory.available_bytes, memory.low_water_bytes or memory.available_bytes, memory.floor_bytes
            found.append(NodeMemory(describe(rank.rank, rank.host), *(size / GIB for size in sizes)))
    return found


async def _clocks(hosts: Sequence[str]) -> dict[str, int]:
    """Returns each node's lowest GPU clock. A node that does not tell it is no reason to lose a result."""
    try:
        async with connect(hosts) as nodes:
            gpus = await gather_or_cancel(node.run(read_gpus) for node in nodes)
    except NodeError:
        return {}
    clocks = [[gpu.clock_mhz for gpu in each if gpu.clock_mhz is not None] for each in gpus]
    return {node.name: min(mhz) for node, mhz in zip(nodes, clocks, strict=True) if mhz}
