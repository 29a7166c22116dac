"""What was read from a machine, once, before anything is decided."""

from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from sparkgap.core.value import Value


class Interface(Value):
    name: str
    address: IPv4Interface
    rdma: bool = False
    mtu: int = 1500
    device: str = ""  # the RDMA device behind it
    socket: str = ""  # the same for the two rails of one cable
    gid_index: int | None = None
    answers: bool = True  # False once a full-sized ping from the head has gone unanswered


class RdmaPort(Value):
    name: str
    device: str
    socket: str
    up: bool


class Disk(Value):
    folder: str
    device: int
    free_bytes: int


class Image(Value):
    fingerprint: str
    labels: dict[str, str] = {}
    size: int = 0


class Memory(Value):
    total_bytes: int
    available_bytes: int
    largest_processes: list[str] = []


class Facts(Memory):
    hostname: str
    machine: str = "aarch64"
    gpus: list[str]
    interfaces: list[Interface]
    rdma_ports: list[RdmaPort] = []
    # The head's and this node's end of the SSH connection.
    ssh_addresses: tuple[str, str] | None = None
    cache_folder: str
    hub_cache: str
    disks: dict[str, Disk] = {}  # those of `cache`, `hub` and, while the image is absent, `images`
    has_ranks: bool = False
    port_errors: dict[int, str] = {}
    # The image, environment or program that the recipe names.
    engine_present: bool
    images: dict[str, Image] = {}
    runtime: str = ""
    runtime_complaint: str = ""


def stock_spark(rank: int) -> Facts:
    """An idle DGX Spark with one cable, for planning with no machine at hand. Its addresses are for examples."""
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
