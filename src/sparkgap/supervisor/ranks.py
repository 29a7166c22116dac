"""The ranks of one launch. They start, are watched and stop as one."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkgap.checks.rules.preflight import memory_problem
from sparkgap.cluster.facts import Memory
from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.value import Value
from sparkgap.plan.launch import Gid, Plan, fits_env_file
from sparkgap.state import deployment as state
from sparkgap.state import logs
from sparkgap.supervisor import failures

POLL_S = 0.5
MEMORY_RETURN_S = 60


class Exit(Value):
    code: int | None
    killed_for: str
    at: float
    seconds_ago: float


class RankStatus(Value):
    """A node's answer about its rank."""

    pid: int | None
    guard_pid: int | None
    exit: Exit | None
    total_bytes: int
    available_bytes: int
    usable_bytes: int
    held_bytes: int
    low_water_bytes: int
    dips: int
    compiling: bool
    log_end: int


@dataclass
class RankMonitor:
    node: Node
    reading: RankStatus | None = None
    read_at: float = 0
    lost_since: float | None = None
    _news: list[str] = field(default_factory=list)

    def record(self, reading: RankStatus, at: float) -> None:
        if self.lost_since:
            self._news.append(f"{self.node.name} answers again.")
        if self.reading and reading.dips > self.reading.dips:
            self._news.append(f"{self.node.name}: memory dipped under the guard's floor and recovered.")
        self.reading, self.read_at, self.lost_since = reading, at, None

    def record_silence(self) -> None:
        if not self.lost_since:
            self.lost_since = time.monotonic()
            self._news.append(f"{self.node.name} does not answer.")

    def take_news(self) -> list[str]:
        news, self._news = self._news, []
        return news

    @property
    def ended_at(self) -> float | None:
        """On the head's clock, since the nodes' clocks need not agree."""
        return self.read_at - self.reading.exit.seconds_ago if self.reading and self.reading.exit else None


class RankGroup:
    def __init__(self, plan: Plan, launch: str, nodes: Sequence[Node]) -> None:
        self.plan, self.launch = plan, launch
        self.monitors = [RankMonitor(node) for node in nodes]

    def _run(self, node: Node) -> dict[str, Any]:
        return {"owner": state.owner(), "run": f"{self.launch}-rank{node.rank}"}

    async def start(self) -> None:
        if "memory-available" not in self.plan.recipe.extras(self.plan.settings).waived:
            await gather_or_cancel(self._wait_for_memory(monitor.node) for monitor in self.monitors)
        # Workers first: each engine's rank 0 expects them, and they wait for it.
        await gather_or_cancel(self._start(monitor.node) for monitor in self.monitors[1:])
        await self._start(self.monitors[0].node)

    async def _wait_for_memory(self, node: Node) -> None:
        deadline = time.monotonic() + MEMORY_RETURN_S
        while problem := memory_problem(self.plan.common, node.name, Memory.model_validate(await node.call("memory"))):
            if time.monotonic() > deadline:
                raise problem
            await asyncio.sleep(1)

    async def _start(self, node: Node) -> None:
        rank, common = self.plan.ranks[node.rank], self.plan.common
        guard = {
            "floor_gib": common.memguard_gib,
            "hold_s": common.memguard_hold_s,
            "hard_gib": common.memguard_hard_gib,
        }
        spec = rank.model_dump(include={"command", "container", "environment"})
        env = rank.env | await _moved_gid(node, rank.gid)
        spec |= {"guard": guard, "env": {} if rank.container else env}
        env_file = "".join(f"{name}={value}\n" for name, value in env.items() if fits_env_file(value))
        await node.call("start", spec=spec, env_file=env_file, **self._run(node))

    async def poll(self, monitor: RankMonitor) -> None:
        """Read a rank's state, and copy what is new in its log: a node that freezes takes its own copy with it."""
        node, run = monitor.node, self._run(monitor.node)
        try:
            reading = RankStatus.model_validate(await node.call("poll", timeout_s=5, **run))
            read_at, log = time.monotonic(), logs.mirror(self.launch, node.rank)
            with contextlib.suppress(OSError):  # A full disk must not stop the watch.
                while log.end() < reading.log_end:
                    offset, text = await node.call("read_log", timeout_s=10, offset=log.end(), **run)
                    if not text:
                        break
                    if offset >= log.end():  # Another poll may have been quicker.
                        log.append(text.encode("latin-1"), offset)
            monitor.record(reading, read_at)
        except NodeError:
            monitor.record_silence()

    async def poll_all(self) -> None:
        await asyncio.gather(*(self.poll(monitor) for monitor in self.monitors if not monitor.lost_since))

    async def watch(self, on_poll: Callable[[RankMonitor], None]) -> None:
        """Poll every node until a rank has ended, and raise as `confirm` does."""

        async def until_it_ends(monitor: RankMonitor) -> None:
            while monitor.ended_at is None:
                await self.poll(monitor)
                on_poll(monitor)
                await asyncio.sleep(POLL_S if monitor.ended_at is None else 0)

        watchers = [asyncio.ensure_future(until_it_ends(monitor)) for monitor in self.monitors]
        try:
            for done in (await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
        finally:
            for watcher in watchers:
                watcher.cancel()
        await self.confirm()

    async def confirm(self) -> None:
        """Read every node now, and raise the failure of the rank that ended first, if any has."""
        await self.poll_all()
        if ended := [monitor for monitor in self.monitors if monitor.ended_at]:
            raise self._failure(min(ended, key=lambda monitor: monitor.ended_at or 0))

    def _failure(self, monitor: RankMonitor) -> SparkgapError:
        assert monitor.reading and monitor.reading.exit
        ended, rank = monitor.reading.exit, monitor.node.rank
        fix = f"see `sparkgap logs --rank {rank}` for the whole log."
        if ended.killed_for:
            how = f"was killed by the memory guard: {ended.killed_for}"
            fix = "free memory on that node, or use a shorter context or fewer streams."
        elif ended.code is None:
            how = "is gone with its guard: the node restarted, or the guard was killed"
        elif ended.code < 0:
            how = f"was killed by signal {-ended.code} ({signal.strsignal(-ended.code)})"
        else:
            how = f"exited with status {ended.code}"
        by_itself = not ended.killed_for and ended.code not in (None, -signal.SIGKILL)
        return failures.failure(f"{monitor.node.name}: rank {rank} {how}.", self.launch, rank, fix, by_itself=by_itself)


async def _moved_gid(node: Node, gid: Gid | None) -> dict[str, str]:
    index = await node.call("gid_index", device=gid.device, address=gid.address) if gid else None
    return dict.fromkeys(gid.variables, str(index)) if gid and index is not None else {}


async def stop_ranks(nodes: Sequence[Node], launch: str) -> dict[str, SparkgapError]:
    """Stop whatever this deployment runs on the nodes, keeping the logs. Returns the hosts where that failed."""
    plan = state.launch_plan(launch)

    async def stop(node: Node) -> None:
        await node.call("stop", timeout_s=240, owner=state.owner())
        if plan and plan.hosts[node.rank : node.rank + 1] == [node.host]:
            await RankGroup(plan, launch, []).poll(RankMonitor(node))
        await node.call("forget", owner=state.owner())

    failed: dict[str, SparkgapError] = {}
    for node, outcome in zip(nodes, await asyncio.gather(*map(stop, nodes), return_exceptions=True), strict=True):
        if isinstance(outcome, NodeError):
            failed[node.host] = outcome
        elif outcome:
            raise outcome
    return failed


def unstopped(left: Mapping[str, SparkgapError]) -> SparkgapError:
    return SparkgapError(
        f"Could not stop the ranks on {', '.join(left)}; one may still run there.",
        detail="\n".join(f"{error.cause} {error.detail}".strip() for error in left.values()),
        fix="run `sparkgap down` again once that is mended; for a machine that is gone for good, add --forget.",
    )
