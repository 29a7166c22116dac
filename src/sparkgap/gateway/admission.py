"""Keeps prompts from taking a node under the guard's floor: one that must wait does, and one that cannot fit is told.

A prompt's cost is its tokens times a rate: the recipe's `prompt_kib`, or more if prompts were seen to take more.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sparkgap.gateway.dialect import ApiError
from sparkgap.recipes.common import ADMISSION_MARGIN, CommonSettings

# Less than these is noise, or the engine's fixed costs.
LEAST_TOKENS, LEAST_BYTES = 500, 64 * 2**20
SETTLE_S = 0.3
REMEMBER_S = 6 * 3600


@dataclass(eq=False)
class PromptCost:
    tokens: int  # an estimate, until the engine's reply tells


@dataclass(frozen=True)
class MemorySample:
    """One busy spell on one node: its largest load, the memory at its peak, and how much of that came back."""

    time: float
    tokens: int
    peak: int
    returned: int


@dataclass
class NodeMemory:
    available: int = 0
    held: int = 0
    idle: int | None = None  # the least that the rank has held
    peak: int = 0
    best_share: int = 0  # the most that other programs have left to the rank
    samples: deque[MemorySample] = field(default_factory=lambda: deque(maxlen=256))
    learned_rate: float = 0

    def learn(self) -> None:
        while self.samples and time.monotonic() - self.samples[0].time > REMEMBER_S:
            self.samples.popleft()
        half = max((each.tokens for each in self.samples), default=0) / 2
        rates = [0.0]
        # Long prompts only: the fixed costs in a short one would be multiplied up.
        lower = max((each for each in self.samples if each.tokens <= half), key=lambda e: e.tokens, default=None)
        for each in (each for each in self.samples if each.tokens > half):
            if each.returned >= LEAST_BYTES:
                rates.append(each.returned / each.tokens)
            # Memory that is kept may be a warm-up's, so it counts only where it grew with the length.
            if lower and each.peak - lower.peak >= LEAST_BYTES and each.tokens >= 2 * lower.tokens:
                rates.append((each.peak - lower.peak) / (each.tokens - lower.tokens))
        self.learned_rate = max(rates)


class Admission:
    def __init__(self, common: CommonSettings, nodes: int) -> None:
        self._common = common
        self._nodes = [NodeMemory() for _ in range(nodes)]
        self._running: list[PromptCost] = []
        self._heaviest: list[PromptCost] = []  # the spell's largest load
        self._quiet_since = 0.0
        self._changed = asyncio.Event()
        self.waiting: list[PromptCost] = []

    def observe(self, rank: int, available: int, held: int) -> None:
        node = self._nodes[rank]
        node.available, node.held = available, held
        node.best_share = max(node.best_share, available + held)
        node.idle = held if node.idle is None else min(node.idle, held)
        node.peak = max(node.peak, held) if self._heaviest else held
        if not self._running and time.monotonic() - self._quiet_since >= SETTLE_S:
            self._end_spell()
        self._wake()

    def note_guard_kill(self, rank: int, share: int) -> None:
        """The rank had taken all of the `share` that other programs left it, however little of that a poll saw."""
        node = self._nodes[rank]
        node.peak, node.held = max(node.peak, int(share - self._common.memguard_gib * 2**30)), node.idle or 0
        self._end_spell()

    def note_new_launch(self) -> None:
        self._heaviest = []
        for node in self._nodes:
            node.idle, node.best_share = None, 0

    def _end_spell(self) -> None:
        tokens, self._heaviest = _load(self._heaviest), []
        for node in self._nodes:
            if tokens >= LEAST_TOKENS and node.idle is not None:
                node.samples.append(
                    MemorySample(time.monotonic(), tokens, node.peak - node.idle, node.peak - node.held)
                )
            node.learn()

    def limit(self, *, now: bool = False) -> float:
        """How many prompt tokens fit at once: on the idle server at best, or `now`."""
        if not (self._common.admission and self._common.memguard_gib):
            return math.inf
        return min(self._limit_on(node, now) for node in self._nodes)

    def _limit_on(self, node: NodeMemory, now: bool) -> float:
        rate = max(self._common.prompt_kib * 1024, node.learned_rate)
        if not rate or node.idle is None:
            return math.inf
        # What prompts hold, or once held and the engine has kept, is there for prompts.
        longest = max((each.tokens for each in node.samples), default=0)
        reusable = min(node.held - node.idle, rate * max(longest, _load(self._heaviest)))
        room = (node.available if now else node.best_share - node.held) + reusable
        return max(0.0, room - self._common.memguard_gib * 2**30) / (rate * ADMISSION_MARGIN)

    async def settle(self, tokens: int) -> None:
        """Before a much longer prompt, wait the moment it takes to see what the last one cost."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                while not self._running and LEAST_TOKENS <= _load(self._heaviest) <= tokens / 2:
                    await self._changed.wait()

    @contextlib.asynccontextmanager
    async def admit(self, cost: PromptCost) -> AsyncIterator[None]:
        self.waiting.append(cost)
        try:
            await self._wait_for_room(cost)
        finally:
            self.waiting.remove(cost)
        self._running.append(cost)
        if _load(self._running) >= _load(self._heaviest):
            self._heaviest = list(self._running)
        try:
            yield
        finally:
            self._running.remove(cost)
            self._quiet_since = time.monotonic()
            self._wake()

    async def _wait_for_room(self, cost: PromptCost) -> None:
        tokens, alone_since = cost.tokens, time.monotonic()
        while tokens + _load(self._ahead_of(cost)) > self.limit(now=True):
            if tokens > (most := self.limit()):
                # Agents look for these words before they compact their history.
                message = f"prompt is too long: {tokens} tokens > {most:.0f} maximum. This model's maximum context"
                message += f" length is {most:.0f} tokens in the memory that this server has."
                raise ApiError(400, "context_length_exceeded", message)
            if self._ahead_of(cost):
                alone_since = time.monotonic()
            elif time.monotonic() - alone_since > self._common.hold_s:
                raise ApiError(503, "out_of_memory", "Other programs hold the memory that this prompt needs.")
            await self._changed.wait()

    def _ahead_of(self, cost: PromptCost) -> list[PromptCost]:
        """Room is kept for those that came first, so that a long prompt is not passed for ever."""
        return self._running + (self.waiting[: self.waiting.index(cost)] if cost.tokens >= LEAST_TOKENS else [])

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


def _load(tickets: list[PromptCost]) -> int:
    return sum(cost.tokens for cost in tickets)
