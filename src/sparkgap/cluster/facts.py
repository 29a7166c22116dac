"""What was read from a machine, once, before anything is decided."""

from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from sparkgap.value import Value


class Interface(Value):
    name: str
    address: IPv4Interface
    rdma: bool = False


class Memory(Value):
    total_bytes: int
    available_bytes: int
    largest_processes: list[str] = []


class Facts(Memory):
    hostname: str
    gpus: list[str]
    interfaces: list[Interface]
    # The head's and this node's end of the SSH connection.
    ssh_addresses: tuple[str, str] | None = None
    cache_folder: str
    hub_cache: str
    cache_free_bytes: int
    hub_free_bytes: int
    has_ranks: bool = False
    port_errors: dict[int, str] = {}
    # The image, environment or program that the recipe names.
    engine_present: bool
    runtime: str = ""
    runtime_complaint: str = ""


def stock_spark(rank: int) -> Facts:
    """An idle DGX Spark with one cable, for planning with no machine at hand. Its address is a documentation one."""
    address = IPv4Interface((IPv4Address("192.0.2.1") + rank, 24))
    return Facts(
        hostname=f"spark-{rank + 1}",
        gpus=["NVIDIA GB10"],
        interfaces=[Interface(name="enp1s0f1np1", address=address, rdma=True)],
        total_bytes=127_600_524 * 1024,
        available_bytes=117 * 2**30,
        cache_folder=f"{Path.home()}/.cache/sparkgap",
        hub_cache=f"{Path.home()}/.cache/huggingface/hub",
        cache_free_bytes=3 * 10**12,
        hub_free_bytes=3 * 10**12,
        engine_present=True,
        runtime="docker",
    )
