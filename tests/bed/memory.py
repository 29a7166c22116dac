"""Sizes an allocation that trips the memory guard."""

from sparkgap.node.guard import GIB, meminfo, per_cpu_free_bytes


def mib_to_fall_under(floor_gib: float) -> int:
    """What to allocate for MemAvailable to fall 1.5 GiB under the floor.

    Memory may have come back since the floor was chosen, and the kernel first hands out pages that it leaves out.
    """
    return int(meminfo()["MemAvailable"] + per_cpu_free_bytes() - (floor_gib - 1.5) * GIB) // 2**20
