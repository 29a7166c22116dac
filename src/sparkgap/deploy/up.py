"""`up`, which `restart`, `rollback` and `tune` call too, and `prepare`, which is its first half."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError, Stopped
from sparkgap.core.finding import Severity
from sparkgap.core.ui import Ui
from sparkgap.deploy.assess import Assessment, assess
from sparkgap.deploy.beside import confirm_sharing, fit_in
from sparkgap.deploy.disk.needs import record_served
from sparkgap.deploy.down import down, lock_for_launch, require_fit_supervisor, stop, stop_unfit_supervisor
from sparkgap.deploy.history import orphaned_plan
from sparkgap.deploy.prepare.run import confirm_jobs, prepare_nodes
from sparkgap.deploy.rehearsal.offer import before_download
from sparkgap.deploy.survey import connect_to
from sparkgap.node import runs
from sparkgap.plan.gateway_only import can_keep_ranks
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment, OrderMark
from sparkgap.state.lock import lock
from sparkgap.state.logs import Follower
from sparkgap.state.records import DRAINING, PROTOCOL, STARTING_RANKS, Order, State
from sparkgap.supervisor.standby import Standby

# Nodes that could not start a launch just now can still get ready for one, though never beside a live server.
WHEN_PREPARING: dict[str, Severity] = {"memory-available": "info", "cannot-listen": "info", "live-server": "error"}
ORDER_TAKEN_S = 60  # A supervisor looks for one five times a second.
Rehearse = Literal["yes", "no", "offer"]  # The offer is made before a large first download.


@dataclass(frozen=True)
class Outcome:
    changed: bool
    warnings: list[str]


async def up(
    spec: LaunchSpec,
    deployment: Deployment,
    ui: Ui,
    *,
    restart: bool = False,
    marked: Sequence[OrderMark] = (),
    dropped: Collection[str] = (),
    rehearse: Rehearse = "no",
    foreground: bool = False,
) -> Outcome:
    """Checks, prepares and starts a launch, and returns once it has generated a token.

    `dropped` names the settings of the running launch that the user has asked to leave out. A command in the
    `foreground` owns the server, so cancelling it stops even ranks that it did not start.
    """
    order, changed, boots, is_ready, earlier_launch = None, False, False, False, ""
    try:
        async with (
            lock_for_launch(deployment, ui),
            Standby(deployment) as supervisor,
            _assessed(spec, deployment, ui, {}) as found,
        ):
            require_fit_supervisor(deployment)
            confirm_sharing(found.plan, deployment, ui)
            running, adopt = deployment.running_plan(), not restart and _can_adopt(found, deployment)
            changed = restart or bool(dropped) or not running or not running.is_same_launch(found.plan)
            if boots := changed and not (running and adopt):
                if not restart and (replaced := running or _other_orphans(found, deployment)):
                    _confirm_replacing(found.plan, replaced, ui)
                confirm_jobs(found, ui, unattended=not spec.recipe_file.is_ours)
                if rehearse != "no":
                    found = await before_download(found, deployment, ui, asked=rehearse == "yes")
                await prepare_nodes(found, ui)
                await stop_unfit_supervisor(deployment, ui)
            elif running and changed:
                _confirm_dropped_settings(found.plan, running, ui, dropped)
            earlier_launch = deployment.state().launch
            if changed:
                order = supervisor.submit(found.plan, adopt=adopt, marked=marked)
            else:
                order = _current_order(found.plan, deployment)
        title = f"Apply the settings to {found.plan.name}" if changed and not boots else ""
        # With the lock free, `down` can end the wait.
        await wait_until_ready(order, deployment, ui, placed=changed, title=title)
        is_ready = True
        record_served(found)  # even with no boot, since the command that began it may have been cut off
        _warn_of_unwatched_ranks(order.plan, deployment, ui)
        return Outcome(changed, await _smoke_test(deployment, ui) if boots and deployment.state().generates else [])
    except asyncio.CancelledError:
        if order and foreground:
            await down(deployment, ui, every=False)
        elif is_ready:
            ui.note("The server is running; `sparkgap down` stops it.")
        elif order and boots:
            await _abandon(order, earlier_launch, deployment, ui)
        raise


def _warn_of_unwatched_ranks(plan: Plan, deployment: Deployment, ui: Ui) -> None:
    if strays := [host for host in deployment.state().workers if host not in plan.hosts]:
        ui.note(f"Warning: an earlier rank may still run on {', '.join(strays)}; `sparkgap down` tries again.")
    for other in (each for each in deployment.others() if runs.active(each.owner) and not each.state().supervisor_pid):
        ui.note(f"Warning: {other.name} has lost its supervisor, and is not served until its own `up` is run again.")


async def prepare(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> list[Job]:
    """Checks a launch and puts its engine and files on every node. Returns the jobs that it did."""
    async with lock_for_launch(deployment, ui), _assessed(spec, deployment, ui, WHEN_PREPARING) as found:
        confirm_jobs(found, ui, unattended=False)
        await prepare_nodes(found, ui)
        return found.jobs


@contextlib.asynccontextmanager
async def _assessed(
    spec: LaunchSpec, deployment: Deployment, ui: Ui, severities: Mapping[str, Severity]
) -> AsyncIterator[Assessment]:
    """Connects, shows the warnings and raises the errors. `severities` overrides that of some findings, by id."""
    spec = await fit_in(spec, deployment)
    async with connect_to(spec.hosts, deployment) as nodes:
        with ui.step("Check the machine" if len(nodes) == 1 else f"Check {len(nodes)} nodes"):
            found = await assess(spec, deployment, nodes, "launch")
            found.report.regraded(severities).raise_errors(ui)
        yield found


def _can_adopt(found: Assessment, deployment: Deployment) -> bool:
    """Whether ranks run, under a supervisor or without one, that can serve this launch with no boot."""
    state, order = deployment.state(), deployment.order()
    if not (theirs := deployment.launch(state.launch).plan()) or (order and order.id != state.order):
        return False
    if state.supervisor_pid:
        fit = state.protocol == PROTOCOL and state.phase not in ("failed", "stopping") and not found.jobs
        fit = fit and (not order or order.plan.identity == theirs.identity)  # or it is about to stop them
    else:
        fit = state.phase == "ready" and all(node.facts.has_ranks for node in found.survey.nodes)
    return fit and can_keep_ranks(theirs, found.survey, found.plan)


def _other_orphans(found: Assessment, deployment: Deployment) -> Plan | None:
    """Returns the plan of ranks that have lost their supervisor, unless this launch is theirs."""
    theirs = orphaned_plan(deployment)
    return theirs if theirs and not can_keep_ranks(theirs, found.survey, found.plan) else None


def _current_order(plan: Plan, deployment: Deployment) -> Order:
    return deployment.order() or Order(id=deployment.state().order, plan=plan)


def _confirm_dropped_settings(plan: Plan, running: Plan, ui: Ui, meant: Collection[str]) -> None:
    """Asks before a setting that was merely left out takes away the server's address or key. Raises on a no."""
    left_out = [name for name in running.request.overrides if name not in {*plan.request.overrides, *meant}]
    if dropped := [name for name in left_out if running.settings.get(name) != plan.settings.get(name)]:
        earlier = " ".join(f"--set {name}={running.request.overrides[name]}" for name in dropped)
        cause = f"{running.name} runs with {earlier}, which this command leaves out."
        if not ui.confirm(f"{cause} Drop that?"):
            raise SparkgapError(cause, fix="repeat that to keep it, or add --yes to drop it.")


def _confirm_replacing(plan: Plan, running: Plan, ui: Ui) -> None:
    """Asks before another launch is replaced. Raises on a no."""
    changed = [name for name, value in plan.settings.items() if running.settings.get(name) != value]
    other = f" with another {', '.join(changed)}" if changed else " as its recipe and model were earlier"
    cause = f"{running.name} is already running{other if running.name == plan.name else ''}."
    if running.common.needs_key and not plan.common.needs_key:
        cause += " In its place, this launch would ask for no key; --set api_key=on makes it ask."
    if not ui.confirm(f"{cause} Replace it?"):
        raise SparkgapError(cause, fix="add --yes to replace it, or --name NAME to run this beside it.")


async def _smoke_test(deployment: Deployment, ui: Ui) -> list[str]:
    """Asks a few trivial questions, and returns warnings about the answers."""
    from sparkgap.deploy.target import smoke_warnings  # `wait_until_ready` has loaded it.

    with ui.step("Check its first answers"):
        return await smoke_warnings(deployment)


async def wait_until_ready(order: Order, deployment: Deployment, ui: Ui, *, placed: bool, title: str = "") -> None:
    """Shows the start's progress. Raises if it fails, or if another command stops or replaces it.

    `placed` says that the order is this command's own, and so is any refusal of it.
    """
    state = deployment.state()
    if state.order == order.id and state.phase == "ready" and not placed:
        return
    follower, doing, deadline = Follower(deployment), "", time.monotonic() + ORDER_TAKEN_S
    with ui.step(title or f"Start {order.plan.name}") as step:
        # The smoke test's HTTP client takes a quarter of a second to import, which costs nothing while the ranks start.
        importlib.import_module("sparkgap.deploy.target")
        while True:
            alive = state.supervisor_pid  # before the state: a supervisor writes its last one, then exits
            state = deployment.state()
            ours = state.order == order.id
            if ours and placed and state.refusal:
                raise state.refusal.error()
            if ours and state.phase == "ready" and alive:
                return
            if _replaced(order, deployment):
                raise SparkgapError("Another command replaced this launch.", fix="see `sparkgap status`.")
            if not alive or (ours and state.phase == "failed"):
                raise why_not_ready(state, deployment)
            if not ours and time.monotonic() > deadline:
                cause = "The supervisor does not take this launch: it is frozen, or older than this sparkgap."
                raise SparkgapError(cause, fix="run `sparkgap down`, then `sparkgap up`.")
            if state.doing != doing:
                step.say(doing := state.doing)
            for line in list(follower.lines())[-1:]:
                step.say(f"rank {line.rank}: {line.text}")
            await asyncio.sleep(0.05)


async def _abandon(order: Order, earlier_launch: str, deployment: Deployment, ui: Ui) -> None:
    """Stops what this command started. It spares another's launch, requests that are finishing, and ranks that stay."""
    async with lock(deployment, ui):
        if _replaced(order, deployment):
            return
        if (state := deployment.state()).order != order.id or state.doing == DRAINING:
            ui.note("The restart goes on; `sparkgap status` follows it.")
        elif state.refusal or (order.adopt and state.launch == earlier_launch and state.doing != STARTING_RANKS):
            ui.note("The ranks that ran before are left running; see `sparkgap status`.")
        else:
            await stop([deployment], ui)


def _replaced(order: Order, deployment: Deployment) -> bool:
    latest = deployment.order()
    return latest is not None and latest.id != order.id


def why_not_ready(state: State, deployment: Deployment) -> SparkgapError:
    if state.failure:
        return state.failure.error()
    if state.phase == "stopped":
        return Stopped("The launch was stopped before it was ready.")
    fix = f"see {deployment.supervisor_log}, then run `sparkgap down`."
    return SparkgapError("The supervisor ended unexpectedly.", fix=fix)
