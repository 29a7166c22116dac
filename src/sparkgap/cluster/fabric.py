"""Works out, from the nodes' facts, how the ranks reach each other: one interface each, and its RDMA rails."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface
from typing import Literal

from sparkgap.cluster import link
from sparkgap.cluster.link import Link
from sparkgap.core.errors import SparkgapError
from sparkgap.node.facts import Facts
from sparkgap.node.network import Interface

Shape = Literal["single", "tcp", "pair", "switch", "ring"]


@dataclass(frozen=True)
class NodePorts:
    """The interface on which one node reaches the others, and its RDMA rails."""

    interface: Interface
    rails: Sequence[Interface] = ()

    @property
    def devices(self) -> str:
        return ",".join(rail.device for rail in self.rails)

    @property
    def gid_index(self) -> int | None:
        return self.rails[0].gid_index if self.rails else None

    @property
    def env(self) -> dict[str, str]:
        """NCCL's variables. It would read an empty index as 0, so an unknown one is left out."""
        variables = {"NCCL_IB_HCA": self.devices} if self.rails else {}
        return variables | ({} if self.gid_index is None else {"NCCL_IB_GID_INDEX": str(self.gid_index)})


@dataclass(frozen=True)
class Fabric:
    shape: Shape
    ports_by_rank: list[NodePorts]
    # The RDMA links in use between two ranks, the lower first. Each is the two ends, in that order.
    links: Mapping[tuple[int, int], list[Link]] = field(default_factory=dict)
    # Why each rail that could be expected is not used.
    dropped: Sequence[str] = ()

    @property
    def rails(self) -> list[Link]:
        return [list(rail) for rail in zip(*(end.rails for end in self.ports_by_rank), strict=True)]


def derive(nodes: Sequence[Facts], addresses: str = "", max_rails: int = 2) -> Fabric:
    """Chooses the fabric. `addresses`, from the `fabric` setting, name the subnet to use."""
    if len(nodes) == 1:
        return Fabric("single", [NodePorts(Interface("lo", IPv4Interface("127.0.0.1/8")))])
    candidates = link.with_rdma(nodes)
    first = _named(nodes, addresses) if addresses else min(candidates, key=_flaws, default=None)
    if first is None or first not in candidates:
        ends, cables = [NodePorts(end) for end in first or link.for_tcp(nodes)], link.by_pair(nodes)
        # In a ring each node has cables of its own to two others, and no subnet joins them all.
        is_ring = not candidates and all(sum(rank in pair for pair in cables) == 2 for rank in range(len(nodes)))
        return Fabric("ring", ends, cables) if is_ring else Fabric("tcp", ends)
    second, dropped = _second_rail(nodes, first, candidates) if max_rails > 1 else (None, [])
    rails = [first, second] if second else [first]
    ends = [NodePorts(end, [rail[rank] for rail in rails]) for rank, end in enumerate(first)]
    links = {(a, b): [[rail[a], rail[b]] for rail in rails] for a, b in itertools.combinations(range(len(nodes)), 2)}
    return Fabric("pair" if len(nodes) == 2 else "switch", ends, links, dropped)


def _flaws(rail: Link) -> tuple[bool, bool]:
    return not all(end.answers for end in rail), any(end.gid_index is None for end in rail)


def _named(nodes: Sequence[Facts], setting: str) -> Link:
    addresses = [IPv4Address(word) for word in setting.replace(",", " ").split()]
    inside = [each for each in link.shared(nodes) if any(one in each[0].address.network for one in addresses)]
    if not inside:
        raise SparkgapError(
            f"The `fabric` setting names {setting}, and not every node has an address on that subnet.",
            detail=link.listing(nodes),
            fix="correct it, or empty it with `sparkgap init --set fabric=` to have the link found at every start.",
        )
    return max(inside, key=lambda each: any(end.address.ip in addresses for end in each))


def _second_rail(nodes: Sequence[Facts], first: Link, candidates: list[Link]) -> tuple[Link | None, list[str]]:
    """Returns the rail of the same sockets in the other PCI domain, or None and why it cannot be used."""
    second, reasons = [], []
    for node, end in zip(nodes, first, strict=True):
        port = next((each for each in node.rdma_ports if each.socket == end.socket and each.device != end.device), None)
        if not (port and port.socket):
            return None, []
        found = next((each for each in node.interfaces if each.name == port.name), None)
        if flaw := _why_not(found, end) if port.up else "is down":
            reasons.append(f"{node.hostname}: {port.name} {flaw}.")
        second += [found] if found else []
    if not reasons and second not in candidates:
        reasons.append(f"These are not on one subnet: {', '.join(f'{end.name} {end.address}' for end in second)}.")
    return None if reasons else second, reasons


def _why_not(second: Interface | None, first: Interface) -> str:
    if second is None:
        return "has no IPv4 address"
    if first.answers and not second.answers:
        return "does not answer a full-sized ping from the head"
    if second.gid_index != first.gid_index:  # NCCL takes one index for all of a process's devices.
        return f"has its RoCE v2 address at GID index {second.gid_index}, and {first.name} at {first.gid_index}"
    return ""
