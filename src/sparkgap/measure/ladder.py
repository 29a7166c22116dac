"""Ever longer prompts, stopped before one could take a node under its memory guard's floor."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from sparkgap.measure.results import size_label
from sparkgap.measure.target import NodeMemory

T = TypeVar("T")

SAMPLE_S = 1.0
# Memory may grow faster than the prompt does, and a wrong guess costs a restart.
GROWTH_MARGIN = 1.25
SPARE_GIB = 0.25


class Ladder:
    def __init__(self, read_memory: Callable[[], Sequence[NodeMemory]]) -> None:
        self._read_memory = read_memory
        self._floors: dict[str, float] = {}
        self._lows: dict[int, dict[str, float]] = {}  # by prompt length; 0 is the idle server

    def low_water(self, tokens: int) -> dict[str, float]:
        return {host: round(low, 2) for host, low in self._lows.get(tokens, {}).items()}

    def objection(self, tokens: int) -> str:
        """Why a prompt this long should not be sent; empty if it may be."""
        climbed = sorted(self._lows)
        if len(climbed) < 2 or tokens <= climbed[-1]:
            return ""
        shorter, longest = climbed[-2:]
        for host, low in self._lows[longest].items():
            per_token = max(0, self._lows[shorter].get(host, low) - low) / (longest - shorter)
            expected = low - per_token * (tokens - longest) * GROWTH_MARGIN
            if expected < self._floors[host] + SPARE_GIB:
                return (
                    f"stopped before {size_label(tokens)}, which could leave {host} {max(expected, 0):.1f} GiB "
                    f"against the guard's floor of {self._floors[host]:g}"
                )
        return ""

    async def climb(self, tokens: int, send: Callable[[], Awaitable[T]]) -> T:
        """Send one prompt, and note each node's least memory meanwhile."""
        before = await asyncio.to_thread(self._read_memory)
        self._floors |= {node.host: node.floor_gib for node in before}
        self._lows.setdefault(0, {node.host: node.available_gib for node in before})
        marks = {node.host: node.low_water_gib for node in before}
        lows = self._lows.setdefault(tokens, {})
        request = asyncio.ensure_future(send())
        try:
            while before and not request.done():
                await asyncio.wait([request], timeout=SAMPLE_S)
                for node in await asyncio.to_thread(self._read_memory):
                    # The guard samples faster, but its mark dates from the launch: it counts only if it moved.
                    moved = node.low_water_gib < marks.get(node.host, 0)
                    seen = node.low_water_gib if moved else node.available_gib
                    lows[node.host] = min(seen, lows.get(node.host, seen))
                    self._floors[node.host] = node.floor_gib
            return await request
        finally:
            request.cancel()
