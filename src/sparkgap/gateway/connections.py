"""Clients' connections: how many there may be, and how long each may idle, or leave its reply unread."""

import asyncio
import contextlib
import logging
import resource
from collections import Counter
from collections.abc import Iterator
from typing import cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from sparkgap.gateway.apis.base import ApiError

MOST_CONNECTIONS = 1024
FILES_A_CONNECTION = 4  # itself, the one to the engine, and its body as it came and as it is sent
OTHER_FILES = 160  # the supervisor's own, and connections that were accepted but are not counted yet
SPARE_CONNECTIONS = 16  # never given to requests that wait, so that there is always one on which to answer
ACCEPTED_AT_ONCE = 16
READ_AT_ONCE = 32 * 2**10  # Every connection can hold a few times this.
HEAD_LIMIT = 64 * 2**10
IDLE_S = 75
UNREAD_S, SLOW_READ_S = 30, 600

# aiohttp's messages quote what the client sent, which may hold a key. Ours are logged in server.py.
SILENT = logging.Logger("aiohttp", logging.CRITICAL + 1)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, pool: "Connections") -> None:
        loop = asyncio.get_running_loop()
        # bodies.py unpacks. A refused body is read on, since many clients look at no reply before they have sent it.
        super().__init__(
            server,
            loop=loop,
            access_log=SILENT,
            logger=SILENT,
            auto_decompress=False,
            lingering_time=IDLE_S,
            read_bufsize=READ_AT_ONCE // 2,
        )
        self._pool = pool
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_bytes = 0
        self._blocked_s = 0.0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)  # aiohttp forgets it while unsent bytes still hold it open
        self._socket.max_size = READ_AT_ONCE  # type: ignore[attr-defined]
        self._expect_request()
        self._pool.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._pool.remove(self)
        _cancel(self._idle_timer, self._write_timer)
        super().connection_lost(exc)

    def abort(self) -> None:
        self._pool.remove(self)
        self._socket.abort()

    def data_received(self, data: bytes) -> None:
        self._pool.note_activity(self)
        self._head_bytes += len(data) if self._body.is_eof() else 0
        queued = len(self._messages)
        super().data_received(data)
        if len(self._messages) > queued:
            self._body = self._messages[-1][1]
            self._head_bytes = self._head_bytes if queued else 0
        if self._head_bytes > HEAD_LIMIT:
            self.abort()

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """Stops the idle clock while a request is handled."""
        _cancel(self._idle_timer)
        self._blocked_s = 0
        try:
            yield
        finally:
            if not self._socket.is_closing():
                self._expect_request()

    def _expect_request(self) -> None:
        self._idle_timer = self._loop.call_later(IDLE_S, self.abort)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing(self._socket.get_write_buffer_size(), self._loop.time(), self._loop.time())

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def _watch_writing(self, unsent: int, progress_at: float, checked_at: float) -> None:
        now, left = self._loop.time(), self._socket.get_write_buffer_size()
        self._blocked_s += now - checked_at
        progress_at = now if left < unsent else progress_at
        if now - progress_at >= UNREAD_S or self._blocked_s >= SLOW_READ_S:
            self.abort()
        else:
            self._write_timer = self._loop.call_later(UNREAD_S / 100, self._watch_writing, left, progress_at, now)


class Connections:
    """At the limit, a new connection takes the place of one that is owed nothing, and has been silent longest."""

    def __init__(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = max(soft, min(hard, OTHER_FILES + MOST_CONNECTIONS * FILES_A_CONNECTION))
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        self.most = max(SPARE_CONNECTIONS + 2, min(MOST_CONNECTIONS, (files - OTHER_FILES) // FILES_A_CONNECTION))
        # In both, the longest silent comes first.
        self._unused: dict[Connection, None] = {}  # They have never sent a byte.
        self._idle: dict[Connection, None] = {}  # between requests, or sending one that has shown no key yet
        self._served: set[Connection] = set()
        self._by_caller: Counter[str | None] = Counter()

    async def listen(self, server: web.Server, host: str, port: int) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(lambda: Connection(server, self), host, port, backlog=ACCEPTED_AT_ONCE)
        # asyncio accepts a whole backlog before it tells us of any, so only the kernel's queue is made long.
        for each in listener.sockets:
            with each.dup() as same:
                same.listen(MOST_CONNECTIONS)
        return listener

    def add(self, connection: Connection) -> None:
        self._unused[connection] = None
        if len(self._unused) + len(self._idle) + len(self._served) > self.most:
            # The larger group gives way. Every client begins as unused, so that group cannot always go first.
            next(iter(self._unused if len(self._unused) > len(self._idle) else self._idle)).abort()

    def remove(self, connection: Connection) -> None:
        self._unused.pop(connection, None)
        self._idle.pop(connection, None)
        self._served.discard(connection)

    def note_activity(self, connection: Connection) -> None:
        if connection in self._unused or connection in self._idle:
            self.remove(connection)
            self._idle[connection] = None

    @contextlib.contextmanager
    def serving(self, request: web.Request, caller: str | None) -> Iterator[None]:
        """Keeps the request's connection open during the block. No caller gets more than three quarters of them."""
        connection, most = cast(Connection, request.protocol), self.most - SPARE_CONNECTIONS
        if len(self._served) >= most or self._by_caller[caller] >= most * 3 // 4:
            raise ApiError(503, "too_many_requests", "Too many requests are open. Send this one again later.")
        self._idle.pop(connection, None)
        self._served.add(connection)
        self._by_caller[caller] += 1
        try:
            yield
        finally:
            self._by_caller[caller] -= 1
            if connection in self._served:
                self._served.remove(connection)
                self._idle[connection] = None

    def close_all(self) -> None:
        """Closes every connection: one that is being served, after its reply."""
        for connection in self._served:
            connection.close()
        for connection in [*self._unused, *self._idle]:
            connection.abort()


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
