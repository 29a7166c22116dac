"""The way to one deployment's engine. It outlives the engine, so that requests can wait through a restart."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable

from sparkgap.gateway.admission import Admission, Usage
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.meter import Meter
from sparkgap.gateway.upstream import Upstream
from sparkgap.state.status import LiveStatus, RequestCounts, Status

DEFAULT_ROUTE = "default"


class Traffic:
    """The requests that an engine has not finished, and when it last made progress."""

    def __init__(self) -> None:
        self.active: dict[Usage, asyncio.Timeout] = {}
        self.last_progress = time.monotonic()

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    @contextlib.asynccontextmanager
    async def track(self, usage: Usage) -> AsyncIterator[None]:
        """Counts a request as active during the block, which `abort_all` ends with a TimeoutError."""
        async with asyncio.timeout(None) as deadline:
            self.active[usage] = deadline
            try:
                yield
            finally:
                del self.active[usage]

    def abort_all(self) -> None:
        """Ends every active request: a hung engine would keep its connections open for ever."""
        for deadline in self.active.values():
            if not deadline.expired():
                deadline.reschedule(0)

    async def drain(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while self.active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


class Route:
    def __init__(self, admission: Admission, status: Callable[[], Status]) -> None:
        self.admission, self.status = admission, status
        self.meter, self.traffic = Meter(), Traffic()
        self.upstream: Upstream | None = None
        self._released, self._held = asyncio.Event(), 0

    def hold(self) -> None:
        """Makes new requests wait. Active ones go on."""
        self.upstream, self.meter = None, Meter()
        self._released.clear()

    def release(self, upstream: Upstream | None) -> None:
        """Ends the wait. Requests go to `upstream`, or are refused if there is none."""
        self.upstream = upstream
        self._released.set()

    async def wait_for_upstream(self, hold_s: float) -> Upstream:
        if not self._released.is_set():
            self._held += 1
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), hold_s)
            finally:
                self._held -= 1
        if self.upstream is None:
            raise ApiError(503, "not_ready", f"The model server is not ready: its state is {self.status().state}.")
        return self.upstream

    def live_status(self) -> LiveStatus:
        waiting = len(self.admission.waiting) + int(self.meter.figures.get("waiting", 0))
        limit = self.admission.limit()
        return LiveStatus.model_construct(
            **dict(self.status()),
            rates=self.meter.rates(),
            requests=RequestCounts(running=max(0, len(self.traffic.active) - waiting), waiting=waiting + self._held),
            context=self.upstream.models[0].get("max_model_len") if self.upstream else None,
            prompt_limit=int(limit) if math.isfinite(limit) else None,
        )
