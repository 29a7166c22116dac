"""Stops deployments: every rank of theirs, and with the last one the supervisor."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable, Sequence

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


async def down(deployment: Deployment, ui: Ui, *, every: bool, forget: bool = False, drain: bool = True) -> bool:
    """Stops this deployment, or `every` one of its home, and returns whether anything ran.

    `forget` gives up on nodes that do not answer. With `drain`, live requests get `drain_s` to finish.
    """
    # First, since the command that rehearses holds the lock.
    rehearsed = every and await stop_rehearsal(deployment.rehearsal, ui, forget=forget)
    running = deployment.any_supervised() if every else deployment.state()
    if (pid := running and running.supervisor_pid) and not drain:
        # Another `down` may hold the lock while it waits for requests.
        if every:
            processes.send(pid, signal.SIGINT)
        else:
            deployment.ask_to_stop("now")
    async with lock(deployment, ui):
        chosen = deployment.all() if every else [deployment]
        try:
            return await stop(chosen, ui, drain=drain) or bool(pid) or rehearsed
        except SparkgapError as error:
            if not (forget and (unfinished := [each for each in chosen if each.state().workers])):
                raise
            ui.note(error.cause)
            for each in unfinished:
                each.write_state(each.state(), workers=[], failure=None)
            return True


async def stop_rehearsal(stage: Deployment, ui: Ui, *, forget: bool = False) -> bool:
    """Returns whether one ran. A node that does not answer is told of, and holds up nothing else."""
    try:
        return stage.is_rehearsal and await down(stage, ui, every=False, forget=forget, drain=False)
    except SparkgapError as error:
        ui.note(f"Warning: {error}")
        return True


@contextlib.asynccontextmanager
async def lock_for_launch(deployment: Deployment, ui: Ui) -> AsyncIterator[None]:
    """Takes the lock, and stops what is left of a rehearsal: its command, which held the lock, has ended."""
    async with lock(deployment, ui):
        if _needs_stopping(deployment.rehearsal.state()):
            await stop_rehearsal(deployment.rehearsal, ui)
        yield


def _needs_stopping(state: State) -> bool:
    return bool(state.phase != "stopped" or state.failure or state.workers or state.supervisor_pid)


def require_fit_supervisor(deployment: Deployment) -> None:
    """Raises if other deployments run under a supervisor that could not take this one too."""
    if other := next((each for each in deployment.others_served() if each.state().protocol != PROTOCOL), None):
        fix = f"run `sparkgap {'down' if other.is_named else 'restart'}` first, to replace its supervisor."
        raise SparkgapError("An earlier release of sparkgap runs this server, and cannot add a model.", fix=fix)


async def stop_unfit_supervisor(deployment: Deployment, ui: Ui) -> None:
    """Stops a supervisor that would not carry out an order: one of another protocol, or one that is ending."""
    if (state := deployment.state()).supervisor_pid and state.protocol != PROTOCOL:
        ui.note("An earlier release of sparkgap runs this server, so it is stopped first.")
        await stop([deployment], ui)
    elif state.supervisor_pid and state.phase == "stopping":
        await stop([deployment], ui)
    await _wait_while(
        lambda: any(each.state().phase == "stopping" for each in deployment.others_served()), STOP_LIMIT_S
    )


async def stop(deployments: Sequence[Deployment], ui: Ui, *, drain: bool = True) -> bool:
    """Does the work of `down`, for a caller that holds the lock. One that cannot be stopped holds up no other."""
    before = {each: each.state() for each in deployments}
    ran = any(map(_needs_stopping, before.values()))
    served = {each: state for each, state in before.items() if state.supervisor_pid}
    drain_s = await _announce_drain(served, ui) if drain else 0
    some = len(deployments) == 1 and deployments[0].others_served()
    what = "the small model" if deployments[0].is_rehearsal else deployments[0].name if some else "every rank"
    with ui.step(f"Stop {what}") if ran else contextlib.nullcontext():
        if served:
            await _end_supervision(served, drain, drain_s + STOP_LIMIT_S)
        left = [_finish(each, was_served=each in served) for each in deployments]
        for outcome in await asyncio.gather(*left, return_exceptions=True):
            if outcome:
                raise outcome
    return ran


async def _announce_drain(served: dict[Deployment, State], ui: Ui) -> float:
    """Says how long live requests may still take, if there are any, and returns that time."""
    drain_s = max((plan.common.drain_s for each in served if (plan := each.last_plan())), default=0)
    if drain_s and (live := sum(map(_live_requests, served))):
        ui.note(f"Live requests ({live}) get {drain_s:g} s to finish; `sparkgap down --now` cuts them.")
        # The first release's supervisor would not wait for them.
        hasty = [each for each, state in served.items() if state.protocol is None]
        await _wait_while(lambda: any(map(_live_requests, hasty)), drain_s)
    return drain_s


def _live_requests(deployment: Deployment) -> int:
    with contextlib.suppress(SparkgapError, OSError):
        if isinstance(status := read_status(deployment), LiveStatus):
            return status.requests.running
    return 0


async def _end_supervision(served: dict[Deployment, State], drain: bool, limit_s: float) -> None:
    """Has the supervisor stop these deployments. If it has no others, it is ended, by force if need be."""
    first, state = next(iter(served.items()))
    if set(first.others_served()) <= served.keys():
        for number in (signal.SIGTERM if drain else signal.SIGINT, signal.SIGKILL):
            if pid := state.supervisor_pid:
                processes.send(pid, number)
                processes.send(pid, signal.SIGCONT)
                await _wait_while(lambda: state.supervisor_pid, limit_s)
        return
    for each in served:
        each.ask_to_stop("drain" if drain else "now")
    if pid := state.supervisor_pid:
        processes.send(pid, signal.SIGCONT)
    if await _wait_while(lambda: any(each.state().supervisor_pid for each in served), limit_s):
        raise SparkgapError(f"The supervisor has not stopped {first.name}.", fix="`sparkgap down` stops every model.")


async def _wait_while(holds: Callable[[], object], limit_s: float) -> bool:
    """Returns whether it still holds after `limit_s`."""
    deadline = time.monotonic() + limit_s
    while (held := bool(holds())) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return held


async def _finish(deployment: Deployment, *, was_served: bool) -> None:
    """Stops what the supervisor has left, or raises why it could not stop that itself."""
    after = deployment.state()
    if not was_served or after.phase != "stopped" or (after.workers and not after.failure):
        await _stop_leftover_ranks(deployment)
    elif after.failure:
        raise after.failure.error()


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
