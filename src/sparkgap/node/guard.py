"""The memory guard's rule. A Spark that runs out of memory freezes, so the rank must die first."""

import os
from typing import TypedDict

from sparkgap.node.disk import read_text

GIB = 2**30
SAMPLE_S = 0.25


def meminfo() -> dict[str, int]:
    """/proc/meminfo, in bytes. On a Spark these figures cover the GPU too."""
    with open("/proc/meminfo") as file:
        return {name: int(rest.split()[0]) * 1024 for name, _, rest in (line.partition(":") for line in file)}


def per_cpu_free_bytes() -> int:
    """Freed pages that wait on per-CPU lists. `MemAvailable` leaves them out, and on a Spark they can be gigabytes."""
    lines = read_text("/proc/zoneinfo").splitlines()
    pages = sum(int(line.split()[1]) for line in lines if line.lstrip().startswith("count:"))
    return pages * os.sysconf("SC_PAGE_SIZE")


class Limits(TypedDict):
    floor_gib: float
    hold_s: float
    hard_gib: float


class Guard:
    def __init__(self, floor_gib: float, hold_s: float, hard_gib: float) -> None:
        self.floor_gib, self.hold_s, self.hard_gib = floor_gib, hold_s, hard_gib
        self.low_water: int | None = None
        self.dips = 0
        self._below_since: float | None = None

    def start_over(self) -> None:
        """Gives the memory that another rank has just freed `hold_s` to come back."""
        self._below_since = None

    def check(self, available: int, now: float) -> str:
        """Returns why the rank must be killed now, or an empty string. A floor of zero turns the guard off."""
        self.low_water = available if self.low_water is None else min(self.low_water, available)
        gib = available / GIB
        if self.floor_gib and gib < self.hard_gib:
            return f"{gib:.2f} GiB available, under the hard floor of {self.hard_gib:g}"
        if gib >= self.floor_gib:
            self.dips += self._below_since is not None
            self._below_since = None
        elif self._below_since is None:
            self._below_since = now
        if self._below_since is not None and now - self._below_since >= self.hold_s:
            return f"{gib:.2f} GiB available, under the floor of {self.floor_gib:g} for {self.hold_s:g} s"
        return ""
