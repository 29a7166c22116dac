"""Stops the supervisor and every rank."""

import asyncio
import signal
import time

from sparkgap.cluster.node import HEAD
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.deploy.survey import connect_to
from sparkgap.node import processes
from sparkgap.state.deployment import Deployment
from sparkgap.state.lock import lock
from sparkgap.state.records import PROTOCOL, Failure, State
from sparkgap.supervisor.ranks import stop_ranks, unstopped

STOP_LIMIT_S = 300


async def down(deployment: Deployment, ui: Ui, *, forget: bool = False) -> bool:
    """Stops everything, and returns whether anything ran. `forget` gives up on nodes that do not answer."""
    async with lock(deployment, ui):
        try:
            return await stop(deployment, ui)
        except SparkgapError as error:
            if not (forget and deployment.state().workers):
                raise
            ui.note(error.cause)
            deployment.write_state(deployment.state(), workers=[], failure=None)
            return True


async def stop_older_supervisor(deployment: Deployment, ui: Ui) -> None:
    """Stops a supervisor of another protocol, which could not read this release's orders."""
    if (state := deployment.state()).supervisor_pid and state.protocol != PROTOCOL:
        ui.note("An earlier release of sparkgap runs this server, so it is stopped first.")
        await stop(deployment, ui)


async def stop(deployment: Deployment, ui: Ui) -> bool:
    """Does the work of `down`, for a caller that holds the lock."""
    before = deployment.state()
    if before.phase == "stopped" and not before.failure and not before.workers and not before.supervisor_pid:
        await _stop_leftover_ranks(deployment)
        return False
    with ui.step("Stop every rank"):
        had_supervisor = bool(before.supervisor_pid)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if pid := before.supervisor_pid:
                processes.send(pid, number)
                processes.send(pid, signal.SIGCONT)
                await wait_for_supervisor_exit(before, STOP_LIMIT_S)
        after = deployment.state()
        if not had_supervisor or after.phase != "stopped" or (after.workers and not after.failure):
            await _stop_leftover_ranks(deployment)
        if failure := deployment.state().failure:
            raise failure.error()
    return True


async def wait_for_supervisor_exit(state: State, limit_s: float) -> None:
    """Returns once the supervisor has gone, or after `limit_s`."""
    deadline = time.monotonic() + limit_s
    while state.supervisor_pid and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def _stop_leftover_ranks(deployment: Deployment) -> None:
    """Stops the ranks that no supervisor has stopped, and stores which workers did not answer."""
    state, plan = deployment.state(), deployment.last_plan()
    # With the state file lost, the last order still names the workers.
    workers = plan.hosts[1:] if plan and not state.order else state.workers
    async with connect_to([HEAD, *workers], deployment) as nodes:
        left = await stop_ranks(deployment, nodes, state.launch)
    failure, workers = Failure.of(unstopped(left)) if left else None, [host for host in workers if host in left]
    deployment.write_state(state, phase="stopped", doing="", pids=[], workers=workers, failure=failure)
