"""Restarts an engine whose memory only grows, such as with its CUDA graphs, while nobody is using it.

Otherwise the memory guard would end it, and in the middle of a request. A restart costs the prompt cache, so it never
comes by the clock.
"""

import asyncio
import time

from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import gib
from sparkgap.gateway.route import Traffic
from sparkgap.supervisor.ranks import RankGroup

IDLE_STALLS = 5  # how many times `stall_s` must pass with no request
LEAST_GROWTH, NEAR_FLOOR = 256 * 2**20, 2 * 2**30


class MemoryGrown(SparkgapError):
    """The reason for a restart that is no crash."""


def restart_would_help(growth: int, room: int) -> bool:
    """Whether the floor is near, and the rank's growth has taken at least half of the room that it had above it."""
    return growth >= LEAST_GROWTH and room <= min(growth, NEAR_FLOOR)


async def watch_growth(group: RankGroup, traffic: Traffic) -> None:
    """Raises MemoryGrown once the server is idle, and a restart would help on some node."""
    while True:
        common = group.plan.common
        idle = not traffic.active and time.monotonic() - traffic.last_request >= IDLE_STALLS * common.stall_s
        # A node that is away could not start again, so the ranks are better left as they are.
        present = not any(monitor.lost_since for monitor in group.monitors)
        for monitor, status in ((each, each.status) for each in group.monitors if each.status):
            monitor.least_held = min(monitor.least_held or status.held_bytes, status.held_bytes)
            growth, node = status.held_bytes - monitor.least_held, monitor.node
            room = status.available_bytes - int(common.memguard_gib * 2**30)
            if idle and present and restart_would_help(growth, room):
                cause = f"{node.name}: the engine has grown by {gib(growth)}, and {gib(room)} is left above the floor."
                raise MemoryGrown(f"{cause} It is restarted while it is idle.")
        await asyncio.sleep(min(1, common.stall_s))
