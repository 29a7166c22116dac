"""Stops the supervisor and every rank."""

import asyncio
import contextlib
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
from sparkgap.state.status import LiveStatus, read_status
from sparkgap.supervisor.ranks import stop_ranks, unstopped

STOP_LIMIT_S = 300


async def down(deployment: Deployment, ui: Ui, *, forget: bool = False, drain: bool = True) -> bool:
    """Stops everything, and returns whether anything ran.

    `forget` gives up on nodes that do not answer. With `drain`, live requests get `drain_s` to finish.
    """
    if (pid := deployment.state().supervisor_pid) and not drain:
        processes.send(pid, signal.SIGINT)  # Another `down` may hold the lock while it waits for requests.
    async with lock(deployment, ui):
        try:
            return await stop(deployment, ui, drain=drain) or bool(pid)
        except SparkgapError as error:
            if not (forget and deployment.state().workers):
                raise
            ui.note(error.cause)
            deployment.write_state(deployment.state(), workers=[], failure=None)
            return True


async def stop_unfit_supervisor(deployment: Deployment, ui: Ui) -> None:
    """Stops a supervisor that would not carry out an order: one of another protocol, or one that is ending."""
    if (state := deployment.state()).supervisor_pid and state.protocol != PROTOCOL:
        ui.note("An earlier release of sparkgap runs this server, so it is stopped first.")
        await stop(deployment, ui)
    elif state.supervisor_pid and state.phase == "stopping":
        await stop(deployment, ui)


async def stop(deployment: Deployment, ui: Ui, *, drain: bool = True) -> bool:
    """Does the work of `down`, for a caller that holds the lock."""
    before = deployment.state()
    if before.phase == "stopped" and not before.failure and not before.workers and not before.supervisor_pid:
        await _stop_leftover_ranks(deployment)
        return False
    had_supervisor, plan = bool(before.supervisor_pid), deployment.last_plan()
    drain_s = plan.common.drain_s if plan and drain and had_supervisor else 0
    if drain_s and (live := _live_requests(deployment)):
        ui.note(f"Live requests ({live}) get {drain_s:g} s to finish; `sparkgap down --now` cuts them.")
        deadline = time.monotonic() + drain_s
        while before.protocol is None and _live_requests(deployment) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)  # The first release's supervisor would not wait for them.
    with ui.step("Stop every rank"):
        for number in (signal.SIGTERM if drain else signal.SIGINT, signal.SIGKILL):
            if pid := before.supervisor_pid:
                processes.send(pid, number)
                processes.send(pid, signal.SIGCONT)
                await _wait_for_exit(before, drain_s + STOP_LIMIT_S)
        after = deployment.state()
        if not had_supervisor or after.phase != "stopped" or (after.workers and not after.failure):
            await _stop_leftover_ranks(deployment)
        elif after.failure:
            raise after.failure.error()
    return True


def _live_requests(deployment: Deployment) -> int:
    with contextlib.suppress(SparkgapError, OSError):
        if isinstance(status := read_status(deployment), LiveStatus):
            return status.requests.running
    return 0


async def _wait_for_exit(state: State, limit_s: float) -> None:
    """Returns once the supervisor has gone, or after `limit_s`."""
    deadline = time.monotonic() + limit_s
    while state.supervisor_pid and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def _stop_leftover_ranks(deployment: Deployment) -> None:
    """Stops the ranks that no supervisor has stopped, and stores which workers did not answer. Raises if any."""
    state, plan = deployment.state(), deployment.last_plan()
    # With the state file lost, the last order still names the workers.
    workers = list(dict.fromkeys(state.workers + (plan.hosts[1:] if plan and not state.order else [])))
    async with connect_to([HEAD, *workers], deployment) as nodes:
        left = await stop_ranks(deployment, nodes, state.launch)
    failure, workers = Failure.of(unstopped(left)) if left else None, [host for host in workers if host in left]
    with contextlib.suppress(OSError):  # The ranks are stopped, even if a full disk cannot record it.
        deployment.write_state(state, phase="stopped", doing="", pids=[], workers=workers, failure=failure)
    if failure:
        raise failure.error()
