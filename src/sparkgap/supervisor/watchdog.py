"""Tells a hung engine from a busy one. `/health` cannot: it stays at 200 while a rank is frozen."""

import asyncio
import contextlib
import time

from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.gateway.server import Gateway
from sparkgap.gateway.upstream import NO_ANSWER, Upstream
from sparkgap.supervisor import failures
from sparkgap.supervisor.ranks import RankGroup

# How many times `stall_s` any prompt may take, besides the time for its length.
PREFILL_STALLS = 4
SLOWEST_DECODE_TOK_S = 2


class Watchdog:
    def __init__(self, group: RankGroup, upstream: Upstream, gateway: Gateway) -> None:
        self._group, self._upstream, self._gateway = group, upstream, gateway
        self._common, self._traffic = group.plan.common, gateway.traffic
        self._tick_s = min(1, self._common.stall_s / 4)

    async def run(self) -> None:
        """Raises once there has been no token for too long, not even for a request of our own."""
        await gather_or_cancel([self._read_counters(), self._probe(), self._judge()])

    def _quiet_s(self) -> float:
        return time.monotonic() - self._traffic.last_progress

    async def _read_counters(self) -> None:
        while True:
            text = await self._upstream.metrics()
            if text is not None and self._gateway.meter.record(text, self._traffic.chunks):
                self._traffic.progress()
            # An engine with no such route logs each miss, so it is asked no more.
            while text == "":
                await asyncio.sleep(self._tick_s)
                self._gateway.meter.record("", self._traffic.chunks)
            await asyncio.sleep(self._tick_s)

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(self._tick_s)
            if self._quiet_s() >= self._common.stall_s:
                with contextlib.suppress(*NO_ANSWER):
                    # It may queue behind a prefill, so it has no deadline but the judge's, and one against loss.
                    async with asyncio.timeout(PREFILL_STALLS * self._common.stall_s):
                        if not await self._upstream.generate():
                            self._traffic.progress()

    async def _judge(self) -> None:
        patience_s, progress = 0.0, 0.0
        while True:
            await asyncio.sleep(self._tick_s)
            if any(m.status and m.status.compiling and not m.lost_since for m in self._group.monitors):
                self._traffic.progress()
            if progress != self._traffic.last_progress:
                patience_s, progress = 0.0, self._traffic.last_progress
            # It does not shrink when a client gives up, because the engine may finish that prefill all the same.
            # Nor does it grow for late arrivals, or a hung engine with steady clients would never run out of it.
            if self._quiet_s() <= 2 * self._common.stall_s + self._tick_s:
                patience_s = max(patience_s, self._silence_explained_s())
            if self._quiet_s() > 2 * self._common.stall_s + patience_s:
                raise self._hang()

    def _silence_explained_s(self) -> float:
        silent = [request for request in self._traffic.active if request.in_prefill and request.cost.tokens]
        if not silent:
            return 0
        prefill_s = sum(request.cost.tokens for request in silent) / self._common.prefill_tok_s
        unseen = 0 if self._gateway.meter.counts_tokens else max(request.unseen_tokens for request in silent)
        return PREFILL_STALLS * self._common.stall_s + prefill_s + unseen / SLOWEST_DECODE_TOK_S

    def _hang(self) -> SparkgapError:
        symptom = f"no token for {self._quiet_s():.0f} s, not even for a test request"
        if lost := [monitor.node.name for monitor in self._group.monitors if monitor.lost_since]:
            return SparkgapError(f"{', '.join(lost)}: unreachable, and {symptom}.", fix="check its power and cables.")
        fix = "see `sparkgap explain --back 1`; if it was only slow, raise `stall_s` or lower `prefill_tok_s`."
        return failures.with_log(f"The engine hangs: {symptom}.", self._group.launch, 0, fix, by_itself=False)
