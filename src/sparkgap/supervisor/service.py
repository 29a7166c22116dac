"""Keeps the ranks of one plan serving: it starts them, watches them, and starts them again."""

# ruff: noqa: BLE001 - no exception may end the supervisor

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from sparkgap.cluster.node import Node
from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.gateway.repairs import Repairs
from sparkgap.gateway.route import Route
from sparkgap.gateway.upstream import Upstream
from sparkgap.plan.gateway_only import with_gateway_settings
from sparkgap.plan.launch import Plan
from sparkgap.state import systemd
from sparkgap.state.deployment import Deployment, name_taken
from sparkgap.state.records import DRAINING, STARTING_RANKS, Failure, Order
from sparkgap.state.status import Status, stored_status
from sparkgap.supervisor import failures
from sparkgap.supervisor.failures import Impaired
from sparkgap.supervisor.growth import MemoryGrown, watch_growth
from sparkgap.supervisor.log import explained, persisting, surviving
from sparkgap.supervisor.ranks import RankGroup, RankMonitor, stop_ranks, unstopped
from sparkgap.supervisor.reporter import Reporter
from sparkgap.supervisor.watchdog import Watchdog

# A launch that served this long was not part of a crash loop.
STABLE_S = 600
LONGEST_BACKOFF_S = 60
LONGEST_RETRY_S = 4
RANK_POLL_S = 0.5
NEIGHBOURS_SETTLE_S = 3


class Service:
    def __init__(
        self, deployment: Deployment, order: Order, reporter: Reporter, route: Route, routes: Mapping[str, Route]
    ) -> None:
        """`routes` are those of all deployments, by name."""
        self._routes = routes
        self._neighbours_settle_at = 0.0
        self._deployment, self._reporter, self._route, self._adopts = deployment, reporter, route, order.adopt
        self.plan = order.plan  # for the next start; the running ranks' own is `RankGroup.plan`
        self._order_id = order.id
        self._nodes = [Node(rank, host) for rank, host in enumerate(self.plan.hosts)]
        self._group: RankGroup | None = None
        self._upstream: Upstream | None = None
        self._ready_at: float | None = None

    @property
    def has_served(self) -> bool:
        return self._ready_at is not None

    async def run(self) -> NoReturn:
        """Raises once the launch has failed for good: before its first token, or too many times in a row."""
        group, crashes = await self._adopt() or await self._start(), 0
        while True:
            began = time.monotonic()
            try:
                await self._serve(group)
            except MemoryGrown as reason:
                await self._take_out_of_service(reason)
            except Exception as raised:
                error = explained(raised)
                if self._ready_at is None:
                    raise error from None
                stable = self._ready_at > began and time.monotonic() - self._ready_at > STABLE_S
                crashes = 1 if stable else crashes + 1
                await self._recover(error, crashes)
            group = await self._start_when_possible()

    async def _take_out_of_service(self, reason: SparkgapError) -> None:
        self._route.hold()
        failure = None if isinstance(reason, MemoryGrown) else Failure.of(reason)
        self._reporter.update(phase="restarting", failure=failure, event=reason.cause)
        if isinstance(reason, Impaired | MemoryGrown):
            self._reporter.update(doing=DRAINING)
            await self._route.traffic.drain(self.plan.common.drain_s)
        await self.stop()

    async def _recover(self, error: SparkgapError, crashes: int) -> None:
        await self._take_out_of_service(error)
        if crashes > self.plan.common.max_restarts:
            cause = f"Gave up after {crashes - 1} restarts in a row. {error.cause}"
            raise SparkgapError(cause, detail=error.detail, fix=error.fix)
        self._reporter.update(doing="Waiting before the next start")
        await asyncio.sleep(min(2 ** (crashes - 1), LONGEST_BACKOFF_S))
        self._reporter.update(restarts=self._reporter.state.restarts + 1)

    async def give_up(self, error: SparkgapError) -> None:
        """Stops the ranks for good. The gateway stays, to tell clients and the status page why."""
        await self.stop()
        self._report_failure(error)

    def _report_failure(self, error: SparkgapError) -> None:
        self._route.refuse(f"The model server has failed. {error.cause}")
        self._reporter.update(phase="failed", doing="", failure=Failure.of(error), event=error.cause)

    async def _start_when_possible(self) -> RankGroup:
        """Tries until the ranks run. A node that is away or short of disk or memory is no crash, and may mend."""
        began, pause_s, told = time.monotonic(), 0.5, False
        while True:
            try:
                group = await self._start()
            except Exception as raised:
                error = explained(raised)
            else:
                self._route.hold()
                self._reporter.update(phase="restarting")
                return group
            if self._reporter.state.phase != "failed" and time.monotonic() - began > self.plan.common.start_timeout_s:
                self._report_failure(error)  # Requests wait no longer, but the tries go on.
            event, told = "" if told else f"The ranks cannot start yet. {error.cause}", True
            self._reporter.update(doing="Waiting until the ranks can start", failure=Failure.of(error), event=event)
            await asyncio.sleep(pause_s := min(2 * pause_s, LONGEST_RETRY_S))

    async def _adopt(self) -> RankGroup | None:
        """Returns the ranks that outlived their supervisor, if they still generate: a new boot costs ten minutes."""
        launch = self._deployment.launch(self._reporter.state.launch)
        earlier = launch.plan()
        if not (self._adopts and self._reporter.state.pids and earlier and earlier.hosts == self.plan.hosts):
            return None
        group = RankGroup(self._deployment, launch, earlier, self._nodes)
        await group.poll_all()
        if any(monitor.status is None or monitor.status.exit for monitor in group.monitors):
            return None
        upstream = _upstream_of(earlier)
        try:
            async with upstream.session:
                await asyncio.wait_for(upstream.wait_for_a_token(), self.plan.common.stall_s)
        except (TimeoutError, SparkgapError):
            return None
        self._group = group
        self._pass_on_gateway_settings()
        self._reporter.update(event="Took over the running ranks.")
        return group

    async def _start(self) -> RankGroup:
        plan, state = self.plan, self._reporter.state
        self._reporter.update(doing=STARTING_RANKS, workers=list(dict.fromkeys(plan.hosts[1:] + state.workers)))
        if left := await stop_ranks(self._deployment, self._nodes, state.launch):
            # A rank left on a node would spoil this launch.
            raise next(iter(left.values())) if self.has_served else unstopped(left)
        group = RankGroup(self._deployment, self._deployment.new_launch(plan), plan, self._nodes)
        try:
            await group.start()
        except Exception:
            if self.has_served:
                group.launch.delete()  # or the tries would push out the log of the crash
            else:
                self._reporter.update(launch=group.launch.id)
            raise
        self._group = group
        if self.plan is not plan:
            self._pass_on_gateway_settings()
        doing, event = "Waiting for a token from the engine", f"Starting {plan.name}."
        self._reporter.update(launch=group.launch.id, pids=[], model=self.plan.served_name, doing=doing, event=event)
        return group

    def change_gateway_settings(self, order: Order) -> None:
        """Takes an order that differs only in the gateway's settings. The ranks go on."""
        self.plan, self._order_id = order.plan, order.id
        self._pass_on_gateway_settings()
        if self._upstream:
            self._upstream.rename(self.plan.served_name)
        if self._upstream and self._reporter.state.phase == "ready":
            self._remember_working()
            self._reporter.update(model=self._upstream.served_name)

    def _pass_on_gateway_settings(self) -> None:
        self._route.admission.settings = self.plan.common
        if group := self._group:
            group.plan = with_gateway_settings(group.plan, self.plan)
            with surviving("store the launch's new settings"):
                group.launch.save_plan(group.plan)

    async def _serve(self, group: RankGroup) -> None:
        """Serves from the ranks, and raises once they have to be restarted."""
        self._upstream = upstream = _upstream_of(group.plan)
        upstream.repairs = Repairs.of(self.plan.repairs, group.plan.ranks[0].model_folder)
        self._route.on_engine_error = group.note_error_reply
        watchers = [persisting(partial(self._watch, group, monitor)) for monitor in group.monitors]
        await gather_or_cancel([*watchers, self._become_ready(group, upstream)])

    async def _become_ready(self, group: RankGroup, upstream: Upstream) -> None:
        began, token = time.monotonic(), asyncio.ensure_future(upstream.wait_for_a_token())
        try:
            while not (await asyncio.wait([token], timeout=RANK_POLL_S))[0]:
                limit = self.plan.common.start_timeout_s  # `up` may raise it meanwhile.
                if time.monotonic() - began > limit:
                    fix = "see `sparkgap logs`, or raise `start_timeout_s`."
                    raise failures.with_log(f"The engine gave no token in {limit:g} s.", group.launch, 0, fix)
            token.result()
        finally:
            token.cancel()
        await group.raise_if_ended()
        for name, route in self._routes.items():
            if route is not self._route and upstream.served_name == route.served_name:
                raise name_taken(upstream.served_name, name)
        await group.mark_sizes()
        self._route.admission.note_new_launch()
        self._route.release(upstream)
        self._ready_at = time.monotonic()
        self._remember_working()
        about_model = {"model": upstream.served_name, "generates": upstream.generates}
        self._reporter.update("Ready.", phase="ready", doing="", failure=None, **about_model)
        for monitor in group.monitors:
            self._note_status(group, monitor)
        watchers = [Watchdog(group, upstream, self._route).run()]
        if "graph_memory" in self.plan.repairs:
            watchers.append(persisting(partial(watch_growth, group, self._route.traffic)))
        await gather_or_cancel(watchers)

    def _remember_working(self) -> None:
        with surviving("store the history"):
            self._deployment.remember_working(self.plan, self._deployment.plans_that_worked())
        with surviving("update the systemd unit"):  # here, since the command that asked for it may be gone by now
            name, for_unit = self._deployment.name, self._deployment.has_mark(self._order_id, "for-unit")
            if for_unit and systemd.follow(name, self.plan.request):
                asyncio.get_running_loop().run_in_executor(None, systemd.reload)

    async def _watch(self, group: RankGroup, monitor: RankMonitor) -> None:
        """Polls one node until its rank has ended or the engine is impaired, and then raises the group's failure."""
        while True:
            await group.poll(monitor)
            self._note_status(group, monitor)
            if monitor.ended_at or group.impaired:
                await group.raise_if_ended()
            await asyncio.sleep(RANK_POLL_S)

    def _note_status(self, group: RankGroup, monitor: RankMonitor) -> None:
        if (pids := [each.status and each.status.pid for each in group.monitors]) != self._reporter.state.pids:
            self._reporter.update(pids=pids)
        while monitor.events:
            self._reporter.update(event=monitor.events.pop(0))
        with surviving("measure a rank's memory"):
            change, monitor.held_change = monitor.held_change, 0
            if self._neighbours_move():  # The GPU's memory that they take or free looks like this rank's.
                self._route.admission.discount(monitor.node.rank, change)
                monitor.least_held = monitor.least_held and monitor.least_held + change
            if (status := monitor.status) and status.exit and status.exit.killed_for:
                self._route.admission.note_guard_kill(monitor.node.rank, status.usable_bytes + status.held_bytes)
            elif status and not status.exit and self._reporter.state.phase == "ready":
                self._route.admission.observe(monitor.node.rank, status.usable_bytes, status.held_bytes)

    def _neighbours_move(self) -> bool:
        """Whether another deployment is starting or stopping, or has just done so."""
        if any(each is not self._route and not each.upstream and each.status().doing for each in self._routes.values()):
            self._neighbours_settle_at = time.monotonic() + NEIGHBOURS_SETTLE_S
        return time.monotonic() < self._neighbours_settle_at

    async def stop(self, last_word: str | None = None) -> dict[str, SparkgapError]:
        """Stops the ranks, and returns the hosts where that failed. `last_word` tells cut requests that it is final."""
        self._route.traffic.abort_all(last_word)
        self._reporter.update(doing="Stopping the ranks")
        left = await stop_ranks(self._deployment, self._nodes, self._reporter.state.launch)
        upstream, self._upstream, self._group = self._upstream, None, None
        if upstream:
            with surviving("close the engine's connections"):
                await upstream.session.close()
        workers = [host for host in self._reporter.state.workers if host in left or host not in self.plan.hosts]
        self._reporter.update(pids=[], workers=workers)
        return left

    async def disconnect(self) -> None:
        await asyncio.gather(*(node.close() for node in self._nodes))

    def status(self) -> Status:
        stored, common = stored_status(self._reporter.state, self.plan, self._deployment.name), self.plan.common
        monitors = self._group.monitors if self._group else []
        lost = any(each.lost_since and time.monotonic() - each.lost_since >= common.stall_s for each in monitors)
        ranks = [each.report(rank, common.memguard_gib) for each, rank in zip(monitors, stored.ranks, strict=False)]
        return stored.model_copy(update={"healthy": stored.healthy and not lost, "ranks": ranks or stored.ranks})


def _upstream_of(plan: Plan) -> Upstream:
    return Upstream(
        plan.engine_url,
        plan.engine_model,
        plan.served_name,
        plan.name,
        plan.recipe.reasoning_efforts,
        private_file=plan.ranks[0].private_file,
    )
