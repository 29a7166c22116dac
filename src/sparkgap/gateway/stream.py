"""A reply of server-sent events that is never silent for long."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping

from aiohttp import web

HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """Its status line goes out as late as it can, so that an early error still has its own."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self.begun = False
        self._request = request
        self._last_write = time.monotonic()

    async def begin(self, headers: Mapping[str, str]) -> None:
        if not self.begun:
            self.begun = True
            self.response.headers.update({**headers, **HEADERS})
            await self.response.prepare(self._request)

    async def write(self, events: bytes) -> None:
        self._last_write = time.monotonic()
        await self.begin({})
        await self.response.write(events)

    @contextlib.contextmanager
    def kept_alive(self, event: bytes, every_s: float) -> Iterator[None]:
        task = asyncio.create_task(self._keep_alive(event, every_s))
        try:
            yield
        finally:
            task.cancel()

    async def _keep_alive(self, event: bytes, every_s: float) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._last_write + every_s - time.monotonic())
                if time.monotonic() - self._last_write >= every_s:
                    await self.write(event)


def whole_events(pending: bytes) -> tuple[bytes, bytes]:
    """Split off what is complete, so that nothing of ours lands inside an event."""
    if pending.endswith((b"\n\n", b"\r\n\r\n")):
        return pending, b""
    end = max((at + len(gap) for gap in (b"\n\n", b"\r\n\r\n") if (at := pending.rfind(gap)) >= 0), default=0)
    return pending[:end], pending[end:]
