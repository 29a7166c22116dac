"""The requests in flight, and when the engine last showed a token for any of them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sparkgap.gateway.admission import PromptCost


@dataclass(eq=False)
class ActiveRequest:
    cost: PromptCost
    # How many tokens it may generate with nothing to show; a stream shows each.
    unseen_tokens: int
    deadline: asyncio.Timeout
    in_prefill: bool = True


class Traffic:
    def __init__(self) -> None:
        self.active: set[ActiveRequest] = set()
        self.last_progress = time.monotonic()
        self.chunks = 0

    def progress(self) -> None:
        self.last_progress = time.monotonic()

    @contextlib.asynccontextmanager
    async def track(self, cost: PromptCost, unseen_tokens: int) -> AsyncIterator[ActiveRequest]:
        """Raises TimeoutError if the flight is cut."""
        async with asyncio.timeout(None) as deadline:
            self.active.add(request := ActiveRequest(cost, unseen_tokens, deadline))
            try:
                yield request
            finally:
                self.active.discard(request)

    def abort_all(self) -> None:
        """End every flight: a hung engine would keep its connections open for ever."""
        for request in self.active:
            if not request.deadline.expired():
                request.deadline.reschedule(0)

    async def drain(self, limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        while self.active and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
