"""The requests in flight, and when the engine last showed a token for any of them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sparkgap.gateway.admission import Ticket


@dataclass(eq=False)
class Flight:
    ticket: Ticket
    # How many tokens it may generate with nothing to show; a stream shows each.
    unseen_tokens: int
    deadline: asyncio.Timeout
    in_prefill: bool = True


class Traffic:
    def __init__(self) -> None:
        self.flights: set[Flight] = set()
        self.last_progress = time.monotonic()
        self.chunks = 0

    def progress(self) -> None:
        self.last_progress = time.monotonic()

    @contextlib.asynccontextmanager
    async def fly(self, ticket: Ticket, unseen_tokens: int) -> AsyncIterator[Flight]:
        """Raises TimeoutError if the flight is cut."""
        async with asyncio.timeout(None) as deadline:
            self.flights.add(flight := Flight(ticket, unseen_tokens, deadline))
            try:
                yield flight
            finally:
                self.flights.discard(flight)

    def cut(self) -> None:
        """End every flight: a hung engine would keep its connections open for ever."""
        for flight in self.flights:
            if not flight.deadline.expired():
                flight.deadline.reschedule(0)

    async def drain(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while self.flights and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
