"""The ranks of one launch. They start, are watched and stop as one."""

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sparkgap.checks.rules.preflight import memory_problem
from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.node import facts, files, guard, network, python_path, runs
from sparkgap.node.env_file import env_file_text
from sparkgap.node.runs import RankSpec, RankStatus
from sparkgap.plan.container import client_env
from sparkgap.plan.launch import Plan
from sparkgap.state.deployment import Deployment, Launch
from sparkgap.state.status import NodeMemory, RankReport
from sparkgap.supervisor import failures
from sparkgap.supervisor.log import explained, surviving

MEMORY_RETURN_S = 60
URL_PATH = re.compile(r"(?<![\w.])/\S*")


@dataclass
class RankMonitor:
    """What the supervisor last heard of one rank."""

    node: Node
    status: RankStatus | None = None
    ended_at: float | None = None  # on the head's clock, since the nodes' clocks need not agree
    lost_since: float | None = None
    least_held: int | None = None  # the memory from which the rank's growth is counted
    held_change: int = 0  # since the service last looked
    events: list[str] = field(default_factory=list)  # those that the supervisor has yet to store

    def record(self, status: RankStatus, at: float) -> None:
        if self.lost_since:
            self.events.append(f"{self.node.name} answers again.")
        if self.status and status.dips > self.status.dips:
            self.events.append(f"{self.node.name}: memory dipped under the guard's floor and recovered.")
        self.held_change += status.held_bytes - self.status.held_bytes if self.status else 0
        self.status, self.lost_since = status, None
        self.ended_at = at - status.exit.seconds_ago if status.exit else None

    def record_silence(self) -> None:
        if not self.lost_since:
            self.lost_since = time.monotonic()
            self.events.append(f"{self.node.name} does not answer.")

    def report(self, stored: RankReport, floor_gib: float) -> RankReport:
        """The rank's entry in the deployment's status."""
        memory = self.status and NodeMemory(**vars(self.status), floor_bytes=int(floor_gib * 2**30))
        guard_pid = self.status and self.status.guard_pid
        return stored.model_copy(update={"reachable": not self.lost_since, "guard_pid": guard_pid, "memory": memory})


class RankGroup:
    def __init__(self, deployment: Deployment, launch: Launch, plan: Plan, nodes: Sequence[Node]) -> None:
        self.launch, self.plan, self._owner = launch, plan, deployment.owner
        self.monitors = [RankMonitor(node) for node in nodes]
        self.impaired: failures.Impaired | None = None

    def _run_name(self, node: Node) -> str:
        return f"{self.launch.id}-rank{node.rank}"

    async def start(self) -> None:
        nodes = [monitor.node for monitor in self.monitors]
        await gather_or_cancel(nodes[rank].run(files.evict, folders) for rank, folders in self.plan.evict.items())
        if "memory-available" not in self.plan.common.waived:
            await gather_or_cancel(map(self._wait_for_memory, nodes))
        # Workers first: each engine's rank 0 expects them, and they wait for it.
        await gather_or_cancel(map(self._start, nodes[1:]))
        await self._start(nodes[0])

    async def _wait_for_memory(self, node: Node) -> None:
        deadline = time.monotonic() + MEMORY_RETURN_S
        while problem := memory_problem(self.plan.common, node.name, await node.run(facts.memory)):
            if time.monotonic() > deadline:
                raise problem
            await asyncio.sleep(1)

    async def _start(self, node: Node) -> None:
        rank, common = self.plan.ranks[node.rank], self.plan.common
        limits = guard.Limits(
            floor_gib=common.memguard_gib, hold_s=common.memguard_hold_s, hard_gib=common.memguard_hard_gib
        )
        env = dict(rank.env)
        if python_path.inherits(env):
            env = await node.run(python_path.resolved, env, rank.runtime, rank.local_image or "")
        if rank.gid and (index := await node.run(network.gid_index, rank.gid.device, rank.gid.address)) is not None:
            env |= dict.fromkeys(rank.gid.variables, str(index))
        inherited = client_env(env) if rank.container else env
        spec = RankSpec(rank.command, inherited, rank.container, rank.environment, limits, rank.private_file)
        await node.run(runs.reserve, self._owner, self._run_name(node))
        await node.run(runs.start, self._owner, self._run_name(node), spec, env_file_text(env))

    async def mark_sizes(self) -> None:
        """Tells the guards that what the ranks hold by now is no growth."""
        with surviving("note the ranks' sizes"):
            await gather_or_cancel(monitor.node.run(runs.mark_sizes) for monitor in self.monitors)

    async def poll(self, monitor: RankMonitor) -> None:
        """Reads a rank's state, and copies what is new in its log: a node that freezes takes its own copy with it."""
        node, run = monitor.node, self._run_name(monitor.node)
        try:
            status = await node.run(runs.poll, self._owner, run)
            read_at, log = time.monotonic(), self.launch.log(node.rank)
            with contextlib.suppress(OSError):  # A full disk must not stop the watch.
                while log.end() < status.log_end:
                    offset, text = await node.run(runs.read_log, self._owner, run, log.end())
                    if not (data := text.encode("latin-1")):
                        break
                    self._scan_log(node, data.decode(errors="replace"))
                    if offset >= log.end():  # Another poll may have been quicker.
                        log.append(data, offset)
            monitor.record(status, read_at)
        except NodeError:
            monitor.record_silence()

    def _scan_log(self, node: Node, text: str) -> None:
        for sign in self.plan.recipe.restart_on:
            # Engines log the path of each request, and a client chooses that.
            if sign in text and sign in URL_PATH.sub("", text):
                self._impair(f"{node.name}: rank {node.rank} logged {sign}", node.rank)

    def note_error_reply(self, reply: bytes, request: bytes) -> None:
        """Takes a server error of the engine. Words that it may only be quoting from the request do not count."""
        for sign in self.plan.recipe.restart_on:
            if sign.encode() in reply and sign.encode() not in request:
                self._impair(f"The engine answered a request with {sign}", 0)

    def _impair(self, what: str, rank: int) -> None:
        fix = f"if it keeps happening, see `sparkgap logs --back 1 --rank {rank}`."
        self.impaired = self.impaired or failures.Impaired(f"{what}, which only a restart cures.", fix=fix)

    async def poll_all(self) -> None:
        await asyncio.gather(*(self.poll(monitor) for monitor in self.monitors if not monitor.lost_since))

    async def raise_if_ended(self) -> None:
        """Polls every node now, and raises the failure of the rank that ended first, or else any impairment."""
        await self.poll_all()
        if ended := [monitor for monitor in self.monitors if monitor.ended_at]:
            raise self._failure(min(ended, key=lambda monitor: monitor.ended_at or 0))
        if self.impaired:
            raise self.impaired

    def _failure(self, monitor: RankMonitor) -> SparkgapError:
        assert monitor.status and monitor.status.exit
        ended, rank = monitor.status.exit, monitor.node.rank
        fix, code = f"see `sparkgap logs --rank {rank}` for the whole log.", ended.code
        if self.plan.ranks[rank].container and code and 128 < code <= 128 + signal.SIGRTMAX:
            code = 128 - code  # That is how a container's runtime reports a signal.
        if ended.killed_for:
            how = f"was killed by the memory guard: {ended.killed_for}"
            fix = "free memory on that node, or use a shorter context or fewer streams."
        elif code is None:
            how = "is gone with its guard: the node restarted, or the guard was killed"
        elif code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            how = f"exited with status {code}"
        by_itself = not ended.killed_for and code not in (None, -signal.SIGKILL)
        cause = f"{monitor.node.name}: rank {rank} {how}."
        return failures.with_log(cause, self.launch, rank, fix, by_itself=by_itself)


async def stop_ranks(deployment: Deployment, nodes: Sequence[Node], launch_id: str) -> dict[str, SparkgapError]:
    """Stops whatever this deployment runs on the nodes, keeping the logs. Returns the hosts where that failed."""
    launch = deployment.launch(launch_id)

    async def stop(node: Node) -> None:
        names = await node.run(runs.names, deployment.owner)
        await node.run(runs.stop, deployment.owner, names)
        with surviving("copy the end of a rank's log"):
            if (plan := launch.plan()) and plan.hosts[node.rank : node.rank + 1] == [node.host]:
                await RankGroup(deployment, launch, plan, []).poll(RankMonitor(node))
        await node.run(runs.forget, deployment.owner, names)

    outcomes = zip(nodes, await asyncio.gather(*map(stop, nodes), return_exceptions=True), strict=True)
    return {node.host: explained(outcome) for node, outcome in outcomes if isinstance(outcome, Exception)}


def unstopped(left: Mapping[str, SparkgapError]) -> SparkgapError:
    return SparkgapError(
        f"Could not stop the ranks on {', '.join(left)}; one may still run there.",
        detail="\n".join(f"{error.cause} {error.detail}".strip() for error in left.values()),
        fix="run `sparkgap down` again once that is mended; for a machine that is gone for good, add --forget.",
    )
