"""A reply of server-sent events, with keep-alives."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from aiohttp import web

HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """It begins as late as it can, so that an early error can still be sent with its own HTTP status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self._request = request
        self._last_write = time.monotonic()
        self._keepalives: asyncio.Task[None] | None = None

    async def begin(self, headers: Mapping[str, str]) -> None:
        if not self.response.prepared:
            self.response.headers.update({**headers, **HEADERS})
            await self.response.prepare(self._request)

    async def write(self, events: bytes) -> None:
        self._last_write = time.monotonic()
        await self.begin({})
        await self.response.write(events)

    def start_keepalives(self, event: bytes, every_s: float) -> None:
        """Writes `event` after each `every_s` of silence."""
        self._keepalives = asyncio.create_task(self._keep_alive(event, every_s))

    def stop_keepalives(self) -> None:
        if self._keepalives:
            self._keepalives.cancel()

    async def _keep_alive(self, event: bytes, every_s: float) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._last_write + every_s - time.monotonic())
                if time.monotonic() - self._last_write >= every_s:
                    await self.write(event)


def whole_events(pending: bytes) -> tuple[bytes, bytes]:
    """Returns the complete events and the rest, so that no keep-alive is written inside an event."""
    if pending.endswith((b"\n\n", b"\r\n\r\n")):
        return pending, b""
    end = max((at + len(gap) for gap in (b"\n\n", b"\r\n\r\n") if (at := pending.rfind(gap)) >= 0), default=0)
    return pending[:end], pending[end:]
