"""What commands do to the deployment: each takes the lock, and leaves the lasting work to the supervisor."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable

from sparkgap.cluster.node import HEAD, connect
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.progress import Progress
from sparkgap.deploy import readying
from sparkgap.deploy.readying import Consent
from sparkgap.deploy.survey import disconnect_if_idle
from sparkgap.node import processes
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.state import deployment as state
from sparkgap.state import logs
from sparkgap.state.deployment import Failure, Order
from sparkgap.supervisor.ranks import stop_ranks, unstopped
from sparkgap.supervisor.standby import supervisor_on_standby

STOP_LIMIT_S = 300
EXIT_LIMIT_S = 3


@contextlib.asynccontextmanager
async def _locked(progress: Progress) -> AsyncIterator[None]:
    import filelock  # slow to import, and a dry run takes no lock

    state.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = filelock.FileLock(state.folder() / "lock")

    def acquired() -> bool:
        try:
            return bool(lock.acquire(blocking=False))
        except filelock.Timeout:
            return False

    if not acquired():
        with progress.step("Wait for another sparkgap command, which may be preparing or asking a question"):
            while not acquired():
                await asyncio.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


async def up(
    spec: LaunchSpec,
    progress: Progress,
    should_replace: Callable[[Plan, Plan], bool],
    consent: Consent = lambda *_: None,
) -> bool:
    """Check, prepare and start; return once a token has come back, and say whether anything changed.

    `should_replace` decides between a running plan and the new one.
    """
    async with _locked(progress):
        with supervisor_on_standby() as hand_over:
            earlier = state.read_order()
            if plan := await _prepared(spec, progress, should_replace, consent):
                if state.has_older_supervisor():
                    progress.note("An earlier release of sparkgap runs this server, so it is stopped first.")
                    await _stop(progress)
                same = earlier is not None and earlier.plan.identity == plan.identity
                orphans = state.read().phase == "ready" and not state.read().supervisor_pid
                hand_over(state.place_order(plan, adopt=orphans and same and not should_replace(plan, plan)))
            order = state.read_order()
    assert order
    try:
        await _wait_until_ready(order, progress)
    except asyncio.CancelledError:
        if plan:
            await _abandon(order, progress)
        raise
    if strays := [host for host in state.read().workers if host not in order.plan.hosts]:
        progress.note(f"Warning: an earlier rank may still run on {', '.join(strays)}; `sparkgap down` tries again.")
    return plan is not None


async def _abandon(order: Order, progress: Progress) -> None:
    """Stop what this command started, and neither another command's launch nor requests that are finishing."""
    async with _locked(progress):
        if _replaced(order):
            return
        if (current := state.read()).order != order.id or current.doing == state.DRAINING:
            progress.note("The restart goes on; `sparkgap status` follows it.")
        else:
            await _stop(progress)


async def _prepared(
    spec: LaunchSpec, progress: Progress, should_replace: Callable[[Plan, Plan], bool], consent: Consent
) -> Plan | None:
    """The plan to order, or None if the running one is to stay."""
    try:
        async with connect(spec.hosts) as nodes:
            checked = await readying.check(spec, nodes, progress, to_start=True)
            current, running = state.read(), state.current_plan()
            is_live = running and current.supervisor_pid and current.phase != "failed"
            if running and is_live and not should_replace(running, checked.plan):
                return None
            await checked.prepare(progress, consent)
    except BaseException:
        disconnect_if_idle(spec.hosts[1:])
        raise
    return checked.plan


async def prepare(spec: LaunchSpec, progress: Progress, consent: Consent) -> list[Job]:
    """Check and prepare, and say what was done."""
    async with _locked(progress):
        try:
            async with connect(spec.hosts) as nodes:
                return await (await readying.check(spec, nodes, progress, to_start=False)).prepare(progress, consent)
        finally:
            disconnect_if_idle(spec.hosts[1:])


def _replaced(order: Order) -> bool:
    latest = state.read_order()
    return latest is not None and latest.id != order.id


async def _wait_until_ready(order: Order, progress: Progress) -> None:
    current = state.read()
    if current.order == order.id and current.phase == "ready":
        return
    follower = logs.Follower(logs.Reader(current.launch, last_bytes=0))
    with progress.step(f"Start {order.plan.name}") as step:
        doing = ""
        while True:
            alive = current.supervisor_pid  # before the state: a supervisor writes its last one, then exits
            current = state.read()
            ours = current.order == order.id
            if ours and current.phase == "ready" and alive:
                return
            if _replaced(order):
                raise SparkgapError("Another command replaced this launch.", fix="see `sparkgap status`.")
            if not alive or (ours and current.phase == "failed"):
                await _let_supervisor_leave(current)
                raise why_not_ready(current)
            if current.doing != doing:
                step.say(doing := current.doing)
            for line in list(follower.lines())[-1:]:
                step.say(f"rank {line.rank}: {line.text}")
            await asyncio.sleep(0.05)


async def _let_supervisor_leave(current: state.State) -> None:
    """It reports a failed start just before it exits, and the next command must not hand it an order."""
    deadline = time.monotonic() + EXIT_LIMIT_S
    while current.supervisor_pid and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


def why_not_ready(current: state.State) -> SparkgapError:
    if current.failure:
        return current.failure.error()
    if current.phase == "stopped":
        return SparkgapError("The launch was stopped before it was ready.")
    fix = f"see {state.folder() / 'supervisor.log'}, then run `sparkgap down`."
    return SparkgapError("The supervisor ended unexpectedly.", fix=fix)


async def down(progress: Progress, *, forget: bool = False) -> bool:
    """Stop the supervisor and every rank, and say if there was any. `forget` gives up on nodes that do not answer."""
    async with _locked(progress):
        try:
            return await _stop(progress)
        except SparkgapError as error:
            if not (forget and state.read().workers):
                raise
            progress.note(error.cause)
            state.write(state.read().model_copy(update={"workers": [], "failure": None}))
            return True


async def _stop(progress: Progress) -> bool:
    before = state.read()
    if before.phase == "stopped" and not before.failure and not before.workers and not before.supervisor_pid:
        await _sweep()
        return False
    with progress.step("Stop every rank"):
        stopped_by_itself = await _end_supervisor(before) and state.read().phase == "stopped"
        after = state.read()
        if not stopped_by_itself or (after.workers and not after.failure):
            await _sweep()
        if failure := state.read().failure:
            raise failure.error()
    return True


async def _end_supervisor(current: state.State) -> bool:
    if not (pid := current.supervisor_pid):
        return False
    processes.send(pid, signal.SIGTERM)
    processes.send(pid, signal.SIGCONT)
    deadline = time.monotonic() + STOP_LIMIT_S
    while current.supervisor_pid:
        if time.monotonic() > deadline:
            processes.send(pid, signal.SIGKILL)
        await asyncio.sleep(0.02)
    return True


async def _sweep() -> None:
    """Do what a supervisor would have done."""
    current, plan = state.read(), state.current_plan()
    # With the state file lost, the last order still names the workers.
    workers = plan.hosts[1:] if plan and not current.order else current.workers
    async with connect([HEAD, *workers]) as nodes:
        left = await stop_ranks(nodes, current.launch)
    disconnect_if_idle(workers)
    ended = {"phase": "stopped", "doing": "", "pids": [], "workers": [host for host in workers if host in left]}
    state.write(current.model_copy(update=ended | {"failure": Failure.of(unstopped(left)) if left else None}))


def rollback_spec() -> LaunchSpec:
    """The last launch that worked, as it was then, whatever has become of its recipe file and settings."""
    current, worked = state.current_plan(), state.plans_that_worked()
    leaving = current.identity if current and state.read().phase != "stopped" else None
    if not (plan := next((each for each in worked if each.identity != leaving), None)):
        raise SparkgapError(
            "No earlier launch has worked, so there is none to return to.", fix="use `sparkgap restart`."
        )
    return LaunchSpec(plan.request, RecipeFile.remembered(plan.name, plan.recipe), plan.settings)
