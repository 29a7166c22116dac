"""Runs `verify` and `bench` against the stand-in server over real loopback sockets, on a simulated clock.

Whenever nothing is ready the clock jumps to the next timer. A minute's stall then takes no time, the product's real
thresholds apply, and no result depends on how busy the machine is.
"""

import asyncio
import selectors

from sparkgap.measure.bench.run import bench
from sparkgap.measure.results import BenchRun, VerifyRun, Workload
from sparkgap.measure.target import Target
from sparkgap.measure.verify.catalog import select
from sparkgap.measure.verify.run import verify
from tests.measure.scripted import Script, ScriptedServer

SMALL = Workload(kinds=("prose", "code"), streams=(1, 4), reply_tokens=33, prefill_sizes=(1024,), repeats=3)


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        # Before a jump that could fire a time limit, give the kernel real time to deliver what is under way.
        ready = super().select(0.2 if timeout is None or timeout > 25 else 0)
        if not ready and timeout:
            self.now += timeout
        return ready


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.jumping = _JumpingSelector()
        super().__init__(self.jumping)

    def time(self) -> float:
        return self.jumping.now

    def run_in_executor(self, executor, function, *arguments):
        """A thread would be overtaken by the clock."""
        future = self.create_future()
        future.set_result(function(*arguments))
        return future


def simulate(coroutine):
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        return runner.run(coroutine)


def served(server: Script | ScriptedServer, work, **target):
    async def run():
        async with (ScriptedServer(server) if isinstance(server, Script) else server).serving() as serving:
            return await work(Target(serving.url, **target))

    return simulate(run())


def verified(server: Script | ScriptedServer, *only: str, quick: bool = False, **target) -> VerifyRun:
    checks = select(only=only, quick=quick)
    return served(server, lambda target: verify(target, checks, lambda _: None, quick=quick), **target)


def benched(server: Script | ScriptedServer, workload: Workload = SMALL, **target) -> BenchRun:
    return served(server, lambda target: bench(target, workload, lambda _: None), **target)


def changed(workload: Workload = SMALL, **fields) -> Workload:
    return workload.model_copy(update=fields)
