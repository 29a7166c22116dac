"""Holds back or refuses prompts that would take a node's memory under the guard's floor.

A prompt's cost is its tokens times a rate: the recipe's `prompt_kib`, or more if prompts were seen to take more.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sparkgap.gateway.apis.base import ApiError
from sparkgap.recipes.common import ADMISSION_MARGIN, CommonSettings

# Less than these is noise, or the engine's fixed costs.
LEAST_TOKENS, LEAST_BYTES = 500, 64 * 2**20
SETTLE_S = 0.3
REMEMBER_S = 6 * 3600


@dataclass(eq=False)
class Usage:
    """What one request takes of the engine."""

    prompt_tokens: int = 0  # an estimate, until the engine tells
    unstreamed_tokens: int = 0  # the most that it may generate before any reaches the gateway
    in_prefill: bool = True


@dataclass(frozen=True)
class MemorySample:
    """One busy period on one node: the most prompt tokens at once, their peak memory, and how much was freed after."""

    time: float
    tokens: int
    peak: int
    freed: int


@dataclass
class MemoryHistory:
    available: int = 0
    held: int = 0  # by the rank
    idle: int | None = None  # the least that the rank has held
    peak: int = 0
    best_share: int = 0  # the most that other programs have left to the rank
    samples: deque[MemorySample] = field(default_factory=lambda: deque(maxlen=256))
    learned_rate: float = 0  # bytes a token

    def learn(self) -> None:
        while self.samples and time.monotonic() - self.samples[0].time > REMEMBER_S:
            self.samples.popleft()
        half = max((each.tokens for each in self.samples), default=0) / 2
        rates = [0.0]
        # Long prompts only: the fixed costs in a short one would be multiplied up.
        lower = max((each for each in self.samples if each.tokens <= half), key=lambda e: e.tokens, default=None)
        for each in (each for each in self.samples if each.tokens > half):
            if each.freed >= LEAST_BYTES:
                rates.append(each.freed / each.tokens)
            # Memory that is kept may be a warm-up's, so it counts only where it grew with the length.
            if lower and each.peak - lower.peak >= LEAST_BYTES and each.tokens >= 2 * lower.tokens:
                rates.append((each.peak - lower.peak) / (each.tokens - lower.tokens))
        self.learned_rate = max(rates)


class Admission:
    def __init__(self, common: CommonSettings, nodes: int) -> None:
        self._common = common
        self._nodes = [MemoryHistory() for _ in range(nodes)]
        self._running: list[Usage] = []
        self._peak_load: list[Usage] = []  # the requests that ran at this busy period's peak
        self._quiet_since = 0.0
        self._changed = asyncio.Event()
        self.waiting: list[Usage] = []

    def observe(self, rank: int, available: int, held: int) -> None:
        """Takes a poll's figures: the bytes that are available on a node, and those that its rank holds."""
        node = self._nodes[rank]
        node.available, node.held = available, held
        node.best_share = max(node.best_share, available + held)
        node.idle = held if node.idle is None else min(node.idle, held)
        node.peak = max(node.peak, held) if self._peak_load else held
        if not self._running and time.monotonic() - self._quiet_since >= SETTLE_S:
            self._end_busy_period()
        self._wake()

    def note_guard_kill(self, rank: int, share: int) -> None:
        """Records that the rank took all `share` bytes that other programs left it, even if no poll saw that."""
        node = self._nodes[rank]
        node.peak, node.held = max(node.peak, int(share - self._common.memguard_gib * 2**30)), node.idle or 0
        self._end_busy_period()

    def note_new_launch(self) -> None:
        self._peak_load = []
        for node in self._nodes:
            node.idle, node.best_share = None, 0

    def _end_busy_period(self) -> None:
        tokens, self._peak_load = _load(self._peak_load), []
        for node in self._nodes:
            if tokens >= LEAST_TOKENS and node.idle is not None:
                sample = MemorySample(time.monotonic(), tokens, node.peak - node.idle, node.peak - node.held)
                node.samples.append(sample)
            node.learn()

    def limit(self, *, now: bool = False) -> float:
        """How many prompt tokens fit at once: in the most memory that the ranks have had, or else `now`."""
        if not (self._common.admission and self._common.memguard_gib):
            return math.inf
        return min(self._limit_on(node, now) for node in self._nodes)

    def _limit_on(self, node: MemoryHistory, now: bool) -> float:
        rate = max(self._common.prompt_kib * 1024, node.learned_rate)
        if not rate or node.idle is None:
            return math.inf
        # Memory that earlier prompts took, and the engine still holds, can be used again.
        longest = max((each.tokens for each in node.samples), default=0)
        reusable = min(node.held - node.idle, rate * max(longest, _load(self._peak_load)))
        room = (node.available if now else node.best_share - node.held) + reusable
        return max(0.0, room - self._common.memguard_gib * 2**30) / (rate * ADMISSION_MARGIN)

    async def settle(self, tokens: int) -> None:
        """Before a much longer prompt, waits briefly until the last one's memory has been measured."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                while not self._running and LEAST_TOKENS <= _load(self._peak_load) <= tokens / 2:
                    await self._changed.wait()

    @contextlib.asynccontextmanager
    async def admit(self, usage: Usage) -> AsyncIterator[None]:
        """Waits for room, and keeps it during the block. Raises an ApiError if there will be none."""
        self.waiting.append(usage)
        try:
            await self._wait_for_room(usage)
        finally:
            self.waiting.remove(usage)
        self._running.append(usage)
        if _load(self._running) >= _load(self._peak_load):
            self._peak_load = list(self._running)
        try:
            yield
        finally:
            self._running.remove(usage)
            self._quiet_since = time.monotonic()
            self._wake()

    async def _wait_for_room(self, usage: Usage) -> None:
        tokens, alone_since = usage.prompt_tokens, time.monotonic()
        while tokens + _load(self._ahead_of(usage)) > self.limit(now=True):
            if tokens > (most := self.limit()):
                # Agents look for these words before they compact their history.
                message = f"prompt is too long: {tokens} tokens > {most:.0f} maximum. This model's maximum context"
                message += f" length is {most:.0f} tokens in the memory that this server has."
                raise ApiError(400, "context_length_exceeded", message)
            if self._ahead_of(usage):
                alone_since = time.monotonic()
            elif time.monotonic() - alone_since > self._common.hold_s:
                raise ApiError(503, "out_of_memory", "Other programs hold the memory that this prompt needs.")
            await self._changed.wait()

    def _ahead_of(self, usage: Usage) -> list[Usage]:
        """The requests to leave room for: running ones, and earlier waiting ones, so that no long prompt starves."""
        earlier = self.waiting[: self.waiting.index(usage)] if usage.prompt_tokens >= LEAST_TOKENS else []
        return self._running + earlier

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


def _load(requests: list[Usage]) -> int:
    return sum(usage.prompt_tokens for usage in requests)
