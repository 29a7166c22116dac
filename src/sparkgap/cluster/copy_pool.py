"""Connections for copies to a worker. One SSH stream is bound by one core, so there are several, on each rail."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence

from sparkgap.cluster import ssh
from sparkgap.cluster.node import Node

CONNECTIONS = 4


class CopyPool:
    def __init__(self, worker: Node, paths: Sequence[Sequence[tuple[str, str]]]) -> None:
        """`paths` has each rail's hops to the worker, as `ssh.route` takes them."""
        self._rank, self._host, self._paths = worker.rank, worker.host, paths
        self._free: asyncio.LifoQueue[Node] = asyncio.LifoQueue()
        self._all: list[Node] = []
        self._opening = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[Node]:
        async with self._opening:
            if not self._all:
                routes = await asyncio.gather(*map(ssh.route, self._paths))
                # sshd may listen on the management port alone.
                usable = itertools.cycle([route for route in routes if route] or [ssh.OWN_CONNECTION])
                self._all = [Node(self._rank, self._host, next(usable)) for _ in range(CONNECTIONS)]
                for connection in self._all:
                    self._free.put_nowait(connection)
        connection = await self._free.get()
        try:
            yield connection
        finally:
            self._free.put_nowait(connection)

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._all))
