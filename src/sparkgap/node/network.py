"""This machine's interfaces, and the RDMA devices behind them."""

import fcntl
import os
import shutil
import socket
import struct
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from subprocess import DEVNULL, Popen

from sparkgap.node.calls import call
from sparkgap.node.disk import read_text

SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK, SIOCGIFMTU = 0x8913, 0x8915, 0x891B, 0x8921
IFF_RUNNING = 0x40
RDMA_DEVICES = Path("/sys/class/infiniband")
IP_AND_ICMP_HEADERS = 28


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface
    rdma: bool = False
    mtu: int = 1500
    device: str = ""  # the RDMA device behind it
    socket: str = ""  # the same for the two rails of one cable
    gid_index: int | None = None
    answers: bool = True  # False once a full-sized ping from another node has gone unanswered
    default_route: bool = False  # It leads to the LAN, and not only to other nodes.


@dataclass(frozen=True)
class RdmaPort:
    name: str
    device: str
    socket: str
    up: bool


def rdma_ports() -> list[RdmaPort]:
    """Every interface that has an RDMA device, with or without a cable or an address."""
    return [
        RdmaPort(
            name=interface.name,
            device=interface.parents[2].name,
            # One socket appears in two PCI domains, at the same address in each. Names are not reliable.
            socket=interface.parents[1].resolve().name.partition(":")[2],
            up=read_text(interface.parents[2] / "ports/1/state").endswith(" ACTIVE"),
        )
        for interface in sorted(RDMA_DEVICES.glob("*/device/net/*"))
    ]


@call()
def gid_index(device: str, address: str) -> int | None:
    """The index of this address's RoCE v2 entry in the device's GID table. It differs between boots and nodes."""
    port, packed = RDMA_DEVICES / device / "ports/1", IPv4Address(address).packed
    wanted = f"{'0000:' * 5}ffff:{packed.hex(':', 2)}"
    for index in sorted(int(path.name) for path in port.glob("gids/*")):
        if "v2" in read_text(port / f"gid_attrs/types/{index}") and read_text(port / f"gids/{index}") == wanted:
            return index
    return None


def interfaces() -> list[Interface]:
    """The interfaces that have a carrier and an IPv4 address."""
    found, ports = [], {port.name: port for port in rdma_ports()}
    routes = [line.split() for line in read_text("/proc/net/route").splitlines()[1:]]
    gateways = {route[0] for route in routes if route[1] == route[7] == "00000000"}  # the destination and its mask
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", os.fsencode(name))
            try:
                flags, address, mask, mtu = (
                    fcntl.ioctl(handle, question, request)
                    for question in (SIOCGIFFLAGS, SIOCGIFADDR, SIOCGIFNETMASK, SIOCGIFMTU)
                )
            except OSError:
                continue
            if not struct.unpack_from("H", flags, 16)[0] & IFF_RUNNING:
                continue
            own, prefix = socket.inet_ntoa(address[20:24]), int.from_bytes(mask[20:24], "big").bit_count()
            interface = Interface(name, IPv4Interface((own, prefix)), mtu=struct.unpack_from("i", mtu, 16)[0])
            interface = replace(interface, default_route=name in gateways)
            if port := ports.get(name):
                index = gid_index(port.device, own)
                interface = replace(interface, rdma=True, device=port.device, socket=port.socket, gid_index=index)
            found.append(interface)
    return found


@call()
def reaches(paths: list[tuple[str, str, int]]) -> list[bool]:
    """For each interface, peer's address and MTU, whether a full-sized packet gets there and back."""
    if not shutil.which("ping"):
        return [True] * len(paths)
    pings = []
    for interface, address, mtu in paths:
        # It ends at the first answer, and tries again until its time is up.
        command = ["ping", "-c1", "-i0.3", "-w2", "-M", "do", "-s", str(mtu - IP_AND_ICMP_HEADERS), "-I", interface]
        pings.append(Popen([*command, address], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL))
    return [ping.wait() == 0 for ping in pings]
