"""Decides when a request may go to the engine: callers take turns, and no prompt takes a node under the guard's floor.

A prompt's cost is its tokens times a rate: the recipe's `prompt_kib`, or more if prompts were seen to take more.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.bodies import BODY_LIMIT, LARGE
from sparkgap.recipes.common import ADMISSION_MARGIN, CommonSettings

# Less than these is noise, or the engine's fixed costs.
LEAST_TOKENS, LEAST_BYTES = 500, 64 * 2**20
SETTLE_S = 0.3
REMEMBER_S = 6 * 3600
# A prompt that was not counted is charged the most that it can be. Up to this share of the limit, that holds nobody up.
UNCOUNTED_SHARE = 1 / 8


@dataclass(eq=False)
class Usage:
    """What one request takes of the engine."""

    prompt_tokens: int = 0
    most_tokens: int | None = None  # while `prompt_tokens` is only an estimate
    caller: str | None = None
    runs_model: bool = True
    body_bytes: int = 0
    unstreamed_tokens: int = 0  # the most that it may generate before any reaches the gateway
    in_prefill: bool = False

    def set_count(self, tokens: int) -> None:
        self.prompt_tokens, self.most_tokens = tokens, None

    @property
    def charged_tokens(self) -> int:
        return self.most_tokens or self.prompt_tokens

    @property
    def large_bytes(self) -> int:
        return self.body_bytes if self.body_bytes > LARGE else 0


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
        self.settings = common
        self._nodes = [MemoryHistory() for _ in range(nodes)]
        self._running: list[Usage] = []
        self._peak_load: list[Usage] = []  # the requests that ran at this busy period's peak
        self._quiet_since = 0.0
        self._changed = asyncio.Event()
        # Each future tells whether the request is admitted, or else must have its tokens counted first.
        self.waiting: dict[Usage, asyncio.Future[bool]] = {}
        self._turns, self._last_turn = itertools.count(1), Counter[str | None]()
        self._starved_since: dict[Usage, float] = {}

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

    def discount(self, rank: int, change: int) -> None:
        """Takes a change in what the rank seems to hold for another model's doing, so that no prompt is blamed."""
        node = self._nodes[rank]
        node.peak += change
        node.idle = None if node.idle is None else node.idle + change

    def note_guard_kill(self, rank: int, share: int) -> None:
        """Records that the rank took all `share` bytes that other programs left it, even if no poll saw that."""
        node = self._nodes[rank]
        # A program that caused the kill may have ended since the last poll, or before any poll saw it.
        share = min(share, node.available + node.held)
        if _load(self._peak_load) > max((each.tokens for each in node.samples), default=0):
            node.peak = max(node.peak, int(share - self.settings.memguard_gib * 2**30))
        node.held = node.idle or 0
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
        if not (self.settings.admission and self.settings.memguard_gib):
            return math.inf
        return min(self._limit_on(node, now) for node in self._nodes)

    def _limit_on(self, node: MemoryHistory, now: bool) -> float:
        rate = max(self.settings.prompt_kib * 1024, node.learned_rate)
        if not rate or node.idle is None:
            return math.inf
        # Memory that earlier prompts took, and the engine still holds, can be used again.
        longest = max((each.tokens for each in node.samples), default=0)
        reusable = min(node.held - node.idle, rate * max(longest, _load(self._peak_load)))
        room = (node.available if now else node.best_share - node.held) + reusable
        return max(0.0, room - self.settings.memguard_gib * 2**30) / (rate * ADMISSION_MARGIN)

    async def settle(self, tokens: int) -> None:
        """Before a much longer prompt, waits briefly until the last one's memory has been measured."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                while not self._running and LEAST_TOKENS <= _load(self._peak_load) <= tokens / 2:
                    await self._changed.wait()

    @contextlib.asynccontextmanager
    async def admit(self, usage: Usage, count: Callable[[], Awaitable[int]]) -> AsyncIterator[None]:
        """Waits for the request's turn and for room, and keeps both during the block.

        It calls `count` if the prompt's exact length matters, and raises an ApiError if there will be no room.
        """
        try:
            while not await self._ask(usage):
                usage.set_count(await count())
            yield
        finally:
            self.waiting.pop(usage, None)
            self._starved_since.pop(usage, None)
            if usage in self._running:
                self._running.remove(usage)
                self._quiet_since = time.monotonic()
            self._wake()

    def _ask(self, usage: Usage) -> asyncio.Future[bool]:
        answer = self.waiting[usage] = asyncio.get_running_loop().create_future()
        self._wake()
        return answer

    def _wake(self) -> None:
        while self.waiting and (usage := self._next()):
            self.waiting.pop(usage).set_result(True)
            self._running.append(usage)
            if usage.runs_model:
                self._last_turn[usage.caller] = next(self._turns)
            if _load(self._running) >= _load(self._peak_load):
                self._peak_load = list(self._running)
        self._changed.set()
        self._changed.clear()

    def _next(self) -> Usage | None:
        """The request to admit now, if any. On the way, it answers those that must be counted or refused.

        The caller with the fewest running requests comes first, and of equals, the one whose last turn is longest ago.
        Room is left for the requests that are passed over, so that no long prompt starves.
        """
        most, room = self.limit(), self.limit(now=True) - sum(each.charged_tokens for each in self._running)
        byte_room = BODY_LIMIT - sum(each.large_bytes for each in self._running)
        running = Counter(each.caller for each in self._running if each.runs_model)
        full = running.total() >= (self.settings.max_requests or math.inf)
        now, tokens_ahead, bytes_ahead = time.monotonic(), 0, 0
        for usage in sorted(self.waiting, key=lambda each: (running[each.caller], self._last_turn[each.caller])):
            answer, tokens, size = self.waiting[usage], usage.charged_tokens, usage.large_bytes
            fits = not tokens or tokens + (tokens_ahead if tokens >= LEAST_TOKENS else 0) <= room
            # An edit can take a body past the limit, and then it goes alone.
            body_fits = not size or min(size, BODY_LIMIT) + bytes_ahead <= byte_room
            has_turn = not (full and usage.runs_model)
            if answer.done():
                pass
            elif usage.most_tokens and (tokens > max(LEAST_TOKENS, most * UNCOUNTED_SHARE) or (has_turn and not fits)):
                answer.set_result(False)
            elif tokens > most and not usage.most_tokens:
                answer.set_exception(_too_long(tokens, most))
            elif fits and body_fits and has_turn:
                return usage
            elif self._running or tokens_ahead or fits:
                self._starved_since.pop(usage, None)
            elif now - self._starved_since.setdefault(usage, now) >= self.settings.hold_s:
                message = "Other programs hold the memory that this prompt needs."
                answer.set_exception(ApiError(503, "out_of_memory", message))
            tokens_ahead, bytes_ahead = tokens_ahead + tokens, bytes_ahead + size
        return None


def _too_long(tokens: int, most: float) -> ApiError:
    # Agents look for these words before they compact their history.
    message = f"prompt is too long: {tokens} tokens > {most:.0f} maximum. This model's maximum context"
    message += f" length is {most:.0f} tokens in the memory that this server has."
    return ApiError(400, "context_length_exceeded", message)


def _load(requests: list[Usage]) -> int:
    return sum(usage.prompt_tokens for usage in requests)
