"""The resident process on the head: it holds the gateway, starts the ranks, and starts them again when they fail."""

import asyncio
import contextlib
import signal
import time

from sparkgap.cluster import ssh
from sparkgap.cluster.node import Node
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.gateway.admission import Admission
from sparkgap.gateway.route import DEFAULT_ROUTE, Route
from sparkgap.gateway.server import Gateway
from sparkgap.gateway.upstream import Upstream
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import client_key
from sparkgap.state.records import DRAINING, Event, Failure, Order
from sparkgap.state.status import Status, stored_status
from sparkgap.supervisor import failures
from sparkgap.supervisor.ranks import RankGroup, RankMonitor, stop_ranks, unstopped
from sparkgap.supervisor.watchdog import Watchdog

# A launch that served this long was not part of a crash loop.
STABLE_S = 600
LONGEST_BACKOFF_S = 60
KEPT_EVENTS = 50
RANK_POLL_S, ORDER_POLL_S = 0.5, 0.2


class Supervisor:
    def __init__(self, deployment: Deployment, order: Order) -> None:
        self._deployment, self._order, self._plan = deployment, order, order.plan
        self._state = deployment.state()
        self._nodes = [Node(rank, host) for rank, host in enumerate(self._plan.hosts)]
        self._group: RankGroup | None = None
        self._upstream: Upstream | None = None
        self._ready_at: float | None = None
        self._route = Route(Admission(self._plan.common, len(self._nodes)), self._status)
        self._gateway = Gateway({DEFAULT_ROUTE: self._route})

    async def run(self) -> None:
        """Serves until SIGTERM, or until a first start fails. Whatever ends it, short of SIGKILL, ends the ranks."""
        serving, failure = asyncio.create_task(self._carry_out_orders()), None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        except SparkgapError as error:
            failure = error
        finally:
            await self._finish(failure)

    async def _carry_out_orders(self) -> None:
        while True:
            order = await self._serve_until_next_order()
            self._route.hold()
            self._update(phase="restarting", order=order.id, failure=None, restarts=0, doing=DRAINING)
            self._update(event="Restart requested.")
            await self._route.traffic.drain(order.plan.common.drain_s)
            await self._stop()
            await asyncio.gather(*(node.close() for node in self._nodes))
            self._order, self._plan = order, order.plan
            self._nodes = [Node(rank, host) for rank, host in enumerate(self._plan.hosts)]
            self._route.admission = Admission(self._plan.common, len(self._nodes))

    async def _serve_until_next_order(self) -> Order:
        serving = asyncio.create_task(self._serve())
        try:
            while True:
                await asyncio.wait([serving], timeout=ORDER_POLL_S)
                if serving.done():
                    serving.result()
                stored = None
                with contextlib.suppress(SparkgapError, OSError):
                    stored = self._deployment.state()
                if stored != self._state:
                    self._update()  # Commands find this process by the state file, so a damaged one is written again.
                with contextlib.suppress(SparkgapError):  # A damaged file is no reason to stop serving.
                    if (order := self._deployment.order()) and order.id != self._order.id:
                        return order
        finally:
            serving.cancel()
            await asyncio.gather(serving, return_exceptions=True)

    async def _serve(self) -> None:
        """Starts the ranks, and again after each failure. Raises if the first start fails, which needs a person."""
        await self._gateway.listen(self._plan.common, client_key(self._plan))
        self._ready_at, crashes = None, 0
        while True:
            began = time.monotonic()
            try:
                await self._launch()
            except SparkgapError as error:
                if self._ready_at is None:
                    raise
                stable = self._ready_at > began and time.monotonic() - self._ready_at > STABLE_S
                crashes = 1 if stable else crashes + 1
                await self._recover(error, crashes)

    async def _recover(self, error: SparkgapError, crashes: int) -> None:
        self._route.hold()
        self._update(phase="restarting", failure=Failure.of(error), event=error.cause)
        left = await self._stop()
        if crashes > self._plan.common.max_restarts:
            await self._give_up(error, f"Gave up after {crashes - 1} restarts in a row.")
        self._update(doing="Waiting before the next start")
        await asyncio.sleep(min(2 ** (crashes - 1), LONGEST_BACKOFF_S))
        # A node that reboots takes minutes, and a rank left on it would spoil the next launch.
        deadline = time.monotonic() + self._plan.common.start_timeout_s
        while left:
            self._update(doing=f"Waiting for {', '.join(left)}")
            if time.monotonic() > deadline:
                await self._give_up(unstopped(left), "Gave up waiting.")
            await asyncio.sleep(1)
            left = await stop_ranks(self._deployment, self._nodes, self._state.launch)
        self._update(restarts=self._state.restarts + 1)

    async def _give_up(self, error: SparkgapError, summary: str) -> None:
        """Stops restarting, and never returns. The gateway stays, to tell clients and the status page why."""
        failure = Failure(cause=f"{summary} {error.cause}", detail=error.detail, fix=error.fix)
        self._update(phase="failed", doing="", failure=failure, event=summary)
        self._route.release(None)
        await asyncio.Event().wait()

    async def _launch(self) -> None:
        """Starts or adopts the ranks, serves from them, and raises once they fail."""
        plan = self._plan
        self._upstream = upstream = Upstream(
            plan.engine_url, plan.engine_model, plan.served_name, plan.name, plan.recipe.reasoning_efforts
        )
        self._group = group = await self._adopt(upstream) or await self._start()
        watchers = [self._watch(group, monitor) for monitor in group.monitors]
        await gather_or_cancel([*watchers, self._become_ready(group, upstream)])

    async def _adopt(self, upstream: Upstream) -> RankGroup | None:
        """Returns the ranks that outlived their supervisor, if they still generate: a new boot costs ten minutes."""
        launch = self._deployment.launch(self._state.launch)
        earlier = launch.plan()
        if not (self._order.adopt and self._state.pids and earlier and earlier.ranks == self._plan.ranks):
            return None
        group = RankGroup(self._deployment, launch, self._plan, self._nodes)
        await group.poll_all()
        if any(monitor.status is None or monitor.status.exit for monitor in group.monitors):
            return None
        try:
            await asyncio.wait_for(upstream.wait_for_a_token(), self._plan.common.stall_s)
        except (TimeoutError, SparkgapError):
            return None
        self._update(event="Took over the running ranks.")
        return group

    async def _start(self) -> RankGroup:
        workers = list(dict.fromkeys(self._plan.hosts[1:] + self._state.workers))
        self._update(doing="Starting the ranks", workers=workers)
        if left := await stop_ranks(self._deployment, self._nodes, self._state.launch):
            raise unstopped(left)
        group = RankGroup(self._deployment, self._deployment.new_launch(self._plan), self._plan, self._nodes)
        event = f"Starting {self._plan.name}."
        self._update(launch=group.launch.id, pids=[], model=self._plan.served_name, event=event)
        await group.start()
        self._update(doing=f"Waiting for a token from {self._plan.engine_url}")
        return group

    async def _become_ready(self, group: RankGroup, upstream: Upstream) -> None:
        try:
            await asyncio.wait_for(upstream.wait_for_a_token(), limit := self._plan.common.start_timeout_s)
        except TimeoutError as error:
            cause, fix = f"The engine gave no token in {limit:g} s.", "see `sparkgap logs`, or raise `start_timeout_s`."
            raise failures.with_log(cause, group.launch, 0, fix) from error
        await group.raise_if_ended()
        self._route.admission.note_new_launch()
        self._route.release(upstream)
        self._ready_at = time.monotonic()
        with contextlib.suppress(OSError, SparkgapError):
            self._deployment.remember_working(self._plan, self._deployment.plans_that_worked())
        self._update(phase="ready", doing="", failure=None, model=upstream.served_name, event="Ready.")
        for monitor in group.monitors:
            self._note_status(group, monitor)
        await Watchdog(group, upstream, self._route).run()

    async def _watch(self, group: RankGroup, monitor: RankMonitor) -> None:
        """Polls one node until its rank has ended, and then raises the group's failure."""
        while True:
            await group.poll(monitor)
            self._note_status(group, monitor)
            if monitor.ended_at:
                await group.raise_if_ended()
            await asyncio.sleep(RANK_POLL_S)

    def _note_status(self, group: RankGroup, monitor: RankMonitor) -> None:
        if (pids := [each.status and each.status.pid for each in group.monitors]) != self._state.pids:
            self._update(pids=pids)
        while monitor.events:
            self._update(event=monitor.events.pop(0))
        if (status := monitor.status) and status.exit and status.exit.killed_for:
            self._route.admission.note_guard_kill(monitor.node.rank, status.usable_bytes + status.held_bytes)
        elif status and not status.exit and self._state.phase == "ready":
            self._route.admission.observe(monitor.node.rank, status.usable_bytes, status.held_bytes)

    async def _stop(self) -> dict[str, SparkgapError]:
        self._route.traffic.abort_all()
        self._update(doing="Stopping the ranks")
        left = await stop_ranks(self._deployment, self._nodes, self._state.launch)
        if self._upstream:
            await self._upstream.session.close()
        self._group = self._upstream = None
        self._update(pids=[], workers=[w for w in self._state.workers if w in left or w not in self._plan.hosts])
        return left

    async def _finish(self, failure: SparkgapError | None) -> None:
        self._route.release(None)
        left = await self._stop()
        await self._gateway.shut_down()
        await asyncio.gather(*(node.close() for node in self._nodes))
        ssh.disconnect(self._plan.hosts[1:])
        reason = failure or (unstopped(left) if left else None)
        phase, event = ("failed", failure.cause) if failure else ("stopped", "Stopped.")
        self._update(phase=phase, doing="", failure=reason and Failure.of(reason), event=event)

    def _status(self) -> Status:
        stored, common = stored_status(self._state, self._plan), self._plan.common
        monitors = self._group.monitors if self._group else []
        lost = any(each.lost_since and time.monotonic() - each.lost_since >= common.stall_s for each in monitors)
        ranks = [each.report(rank, common.memguard_gib) for each, rank in zip(monitors, stored.ranks, strict=False)]
        return stored.model_copy(update={"healthy": stored.healthy and not lost, "ranks": ranks or stored.ranks})

    def _update(self, event: str = "", **changes: object) -> None:
        if event:
            changes["events"] = [*self._state.events, Event(time=time.time(), message=event)][-KEPT_EVENTS:]
        self._state = self._state.model_copy(update=changes)
        with contextlib.suppress(OSError):  # A full disk must not stop the service.
            self._deployment.write_state(self._state)
