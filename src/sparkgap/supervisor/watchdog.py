"""Tells a hung engine from a busy one. `/health` cannot: it stays at 200 while a rank is frozen."""

import asyncio
import errno
import time

from sparkgap.core.errors import SparkgapError
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.gateway.route import Route
from sparkgap.gateway.upstream import NO_ANSWER, Upstream
from sparkgap.recipes.common import CommonSettings
from sparkgap.supervisor import failures
from sparkgap.supervisor.log import persisting
from sparkgap.supervisor.ranks import RankGroup

# How many times `stall_s` any prompt may take, besides the time for its length.
PREFILL_STALLS = 4
SLOWEST_DECODE_TOK_S = 2


class Watchdog:
    def __init__(self, group: RankGroup, upstream: Upstream, route: Route) -> None:
        self._group, self._upstream, self._meter = group, upstream, route.meter
        self._traffic = route.traffic

    @property
    def _common(self) -> CommonSettings:
        return self._group.plan.common  # `up` may change the time-outs under running ranks.

    @property
    def _tick_s(self) -> float:
        return min(1, self._common.stall_s / 4)

    async def run(self) -> None:
        """Raises once there has been no token for too long, not even for a request of our own."""
        self._traffic.note_progress()
        await gather_or_cancel(map(persisting, [self._read_counters, self._probe, self._detect_hang]))

    def _quiet_s(self) -> float:
        return time.monotonic() - self._traffic.last_progress

    async def _read_counters(self) -> None:
        text = None
        while True:
            if text != "":  # An engine with no metrics logs each miss, so it is asked no more.
                text = await self._upstream.metrics()
            if text is not None and self._meter.record(text):
                self._traffic.note_progress()
            await asyncio.sleep(self._tick_s)

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(self._tick_s)
            if self._quiet_s() >= self._common.stall_s:
                try:
                    # It may queue behind a prefill, so the time limit is only for a request that got lost.
                    async with asyncio.timeout(PREFILL_STALLS * self._common.stall_s):
                        if not await self._upstream.generate():
                            self._traffic.note_progress()
                except NO_ANSWER as error:
                    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                        self._traffic.note_progress()  # The engine was never asked, so its silence shows nothing.

    async def _detect_hang(self) -> None:
        grace_s, progress = 0.0, 0.0
        while True:
            await asyncio.sleep(self._tick_s)
            if any(m.status and m.status.compiling and not m.lost_since for m in self._group.monitors):
                self._traffic.note_progress()
            if progress != self._traffic.last_progress:
                grace_s, progress = 0.0, self._traffic.last_progress
            # The grace does not shrink when a client gives up, because the engine may finish that prefill all the same.
            # Nor does it grow for late arrivals, or a hung engine with steady clients would never run out of it.
            if self._quiet_s() <= 2 * self._common.stall_s + self._tick_s:
                grace_s = max(grace_s, self._silence_explained_s())
            if self._quiet_s() > 2 * self._common.stall_s + grace_s:
                raise self._hang()

    def _silence_explained_s(self) -> float:
        """How long the active requests may rightly keep the engine silent."""
        silent = [usage for usage in self._traffic.active if usage.in_prefill and usage.prompt_tokens]
        if not silent:
            return 0
        prefill_s = sum(usage.prompt_tokens for usage in silent) / self._common.prefill_tok_s
        unseen = 0 if "generated" in self._meter.figures else max(usage.unstreamed_tokens for usage in silent)
        return PREFILL_STALLS * self._common.stall_s + prefill_s + unseen / SLOWEST_DECODE_TOK_S

    def _hang(self) -> SparkgapError:
        symptom = f"no token for {self._quiet_s():.0f} s, not even for a test request"
        if lost := [monitor.node.name for monitor in self._group.monitors if monitor.lost_since]:
            return SparkgapError(f"{', '.join(lost)}: unreachable, and {symptom}.", fix="check its power and cables.")
        fix = "see `sparkgap explain --back 1`; if it was only slow, raise `stall_s` or lower `prefill_tok_s`."
        return failures.with_log(f"The engine hangs: {symptom}.", self._group.launch, 0, fix, by_itself=False)
