"""The facts of a stock DGX Spark, for planning with no machine at hand."""

from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from sparkgap.node.facts import Disk, Facts
from sparkgap.node.network import Interface, RdmaPort


def stock_spark(rank: int) -> Facts:
    """An idle Spark with one cable. Its addresses are for examples."""
    rails = [
        Interface(
            name=f"en{domain}p1s0f1np1",
            address=IPv4Interface((IPv4Address(first) + rank, 24)),
            rdma=True,
            mtu=9000,
            device=f"roce{domain}p1s0f1",
            socket="01:00.1",
            gid_index=3,
        )
        for domain, first in (("", "192.0.2.1"), ("P2", "198.51.100.1"))
    ]
    return Facts(
        hostname=f"spark-{rank + 1}",
        gpus=["NVIDIA GB10"],
        interfaces=rails,
        rdma_ports=[RdmaPort(name=rail.name, device=rail.device, socket=rail.socket, up=True) for rail in rails],
        total_bytes=127_600_524 * 1024,
        available_bytes=117 * 2**30,
        cache_folder=f"{Path.home()}/.cache/sparkgap",
        hub_cache=f"{Path.home()}/.cache/huggingface/hub",
        disks=dict.fromkeys(("cache", "hub", "images"), Disk(folder="/", device=1, free_bytes=3 * 10**12)),
        engine_present=True,
        runtime="docker",
    )
