"""`up`, which `restart`, `rollback` and `tune` call too, and `prepare`, which is its first half."""

import asyncio
import time
from dataclasses import dataclass

from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import assess_for_launch, check_engine
from sparkgap.deploy.confirm import confirm_jobs, confirm_replacement
from sparkgap.deploy.down import stop, stop_older_supervisor
from sparkgap.deploy.prepare.run import fetch_engine, prepare_nodes
from sparkgap.deploy.survey import connect_to
from sparkgap.plan.jobs import Job
from sparkgap.state.deployment import Deployment
from sparkgap.state.lock import lock
from sparkgap.state.logs import Follower
from sparkgap.state.records import DRAINING, Order, State
from sparkgap.supervisor.standby import Standby

EXIT_LIMIT_S = 3


@dataclass(frozen=True)
class Outcome:
    changed: bool
    warnings: list[str]


async def up(spec: LaunchSpec, deployment: Deployment, ui: Ui, *, restart: bool = False) -> Outcome:
    """Checks, prepares and starts a launch, and returns once it has generated a token."""
    async with lock(deployment, ui), Standby(deployment) as supervisor, connect_to(spec.hosts, deployment) as nodes:
        found = await assess_for_launch(spec, deployment, nodes, ui)
        if changed := restart or not deployment.runs(found.plan):
            confirm_replacement(found.plan, None if restart else deployment.running_plan(), ui)
            confirm_jobs(found, ui, unattended=not spec.recipe_file.in_catalog)
            await fetch_engine(found, ui)
            await check_engine(found, ui)
            await prepare_nodes(found, ui)
            await stop_older_supervisor(deployment, ui)
            supervisor.submit(found.plan, restart=restart)
        order = deployment.order()
    assert order
    await wait_until_ready(order, deployment, ui, abandon=changed)  # The lock is free again, so `down` can end it.
    return Outcome(changed, await smoke_test(deployment, ui) if changed else [])


async def prepare(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> list[Job]:
    """Checks a launch and puts its engine and files on every node. Returns the jobs that it did."""
    async with lock(deployment, ui), connect_to(spec.hosts, deployment) as nodes:
        found = await assess_for_launch(spec, deployment, nodes, ui, only_preparing=True)
        confirm_jobs(found, ui, unattended=False)
        await fetch_engine(found, ui)
        await check_engine(found, ui)
        await prepare_nodes(found, ui)
        return found.jobs


async def smoke_test(deployment: Deployment, ui: Ui) -> list[str]:
    """Asks a few trivial questions, and returns warnings about the answers."""
    from sparkgap.deploy.target import smoke_warnings  # Its HTTP client is slow to import, and would delay the start.

    try:
        with ui.step("Check its first answers"):
            return await smoke_warnings(deployment)
    except asyncio.CancelledError:
        ui.note("The server is running; `sparkgap down` stops it.")
        raise


async def wait_until_ready(order: Order, deployment: Deployment, ui: Ui, *, abandon: bool) -> None:
    """Raises if the launch fails. With `abandon`, Ctrl-C stops the launch too."""
    try:
        await _follow_start(order, deployment, ui)
    except asyncio.CancelledError:
        if abandon:
            await _abandon(order, deployment, ui)
        raise
    if strays := [host for host in deployment.state().workers if host not in order.plan.hosts]:
        ui.note(f"Warning: an earlier rank may still run on {', '.join(strays)}; `sparkgap down` tries again.")


async def _follow_start(order: Order, deployment: Deployment, ui: Ui) -> None:
    state = deployment.state()
    if state.order == order.id and state.phase == "ready":
        return
    follower, doing = Follower(deployment), ""
    with ui.step(f"Start {order.plan.name}") as step:
        while True:
            alive = state.supervisor_pid  # before the state: a supervisor writes its last one, then exits
            state = deployment.state()
            ours = state.order == order.id
            if ours and state.phase == "ready" and alive:
                return
            if _replaced(order, deployment):
                raise SparkgapError("Another command replaced this launch.", fix="see `sparkgap status`.")
            if not alive or (ours and state.phase == "failed"):
                await _let_supervisor_leave(state)
                raise why_not_ready(state, deployment)
            if state.doing != doing:
                step.say(doing := state.doing)
            for line in list(follower.lines())[-1:]:
                step.say(f"rank {line.rank}: {line.text}")
            await asyncio.sleep(0.05)


async def _abandon(order: Order, deployment: Deployment, ui: Ui) -> None:
    """Stops what this command started, but neither another command's launch nor requests that are finishing."""
    async with lock(deployment, ui):
        if _replaced(order, deployment):
            return
        if (state := deployment.state()).order != order.id or state.doing == DRAINING:
            ui.note("The restart goes on; `sparkgap status` follows it.")
        else:
            await stop(deployment, ui)


def _replaced(order: Order, deployment: Deployment) -> bool:
    latest = deployment.order()
    return latest is not None and latest.id != order.id


async def _let_supervisor_leave(state: State) -> None:
    """It reports a failed start just before it exits, and the next command must not hand it an order."""
    deadline = time.monotonic() + EXIT_LIMIT_S
    while state.supervisor_pid and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


def why_not_ready(state: State, deployment: Deployment) -> SparkgapError:
    if state.failure:
        return state.failure.error()
    if state.phase == "stopped":
        return SparkgapError("The launch was stopped before it was ready.")
    fix = f"see {deployment.supervisor_log}, then run `sparkgap down`."
    return SparkgapError("The supervisor ended unexpectedly.", fix=fix)
