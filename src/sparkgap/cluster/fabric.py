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

Shape = Literal["single", "tcp", "pair", "switch", "mesh", "ring"]
# With no switch, each port reaches one peer. NCCL must then keep the ports apart, and choose one by the peer's subnet.
SWITCHLESS_ENV = {"NCCL_NET_PLUGIN": "none", "NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_MERGE_NICS": "0"}
# NCCL's other algorithms join ranks that are not neighbours, and RDMA is not forwarded.
RING_ENV = SWITCHLESS_ENV | {"NCCL_ALGO": "Ring"}


@dataclass(frozen=True)
class NodePorts:
    """The interface on which one node reaches the others, and its RDMA rails."""

    interface: Interface
    rails: Sequence[Interface] = ()
    wiring_env: Mapping[str, str] = field(default_factory=dict)  # what NCCL needs where there is no switch

    @property
    def devices(self) -> str:
        return ",".join(rail.device for rail in self.rails)

    @property
    def gid_index(self) -> int | None:
        """None for two cables: either may restart alone and move its index, so NCCL must find each device's own."""
        return self.rails[0].gid_index if self.rails and not self.wiring_env else None

    @property
    def env(self) -> dict[str, str]:
        """NCCL's variables. It would read an empty index as 0, so an unknown one is left out."""
        variables = {"NCCL_IB_HCA": self.devices, **self.wiring_env} if self.rails else {}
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
    def is_switchless(self) -> bool:
        return self.shape in ("mesh", "ring")

    @property
    def rails(self) -> list[tuple[Sequence[int], Link]]:
        """Each rail in use: the ranks that it joins, and their ends."""
        if self.is_switchless:
            return [(pair, rail) for pair, rails in self.links.items() for rail in rails]
        ends = zip(*(end.rails for end in self.ports_by_rank), strict=True)
        return [(range(len(rail)), list(rail)) for rail in ends]

    def paths_to(self, rank: int) -> list[list[tuple[int, str]]]:
        """For each rail, the hops from the head to a worker: a rank, and its address on the cable that leads there."""
        ranks = [0, rank]
        if self.shape == "ring":
            order = link.cable_order(self.links)
            place = order.index(rank)
            ranks = min(order[: place + 1], [0, *reversed(order[place:])], key=len)
        cables = [
            [(b, str(rail[a < b].address.ip)) for rail in self.links.get((min(a, b), max(a, b)), [])]
            for a, b in itertools.pairwise(ranks)
        ]
        return [list(path) for path in zip(*cables, strict=True)]


def derive(nodes: Sequence[Facts], addresses: str = "", max_rails: int = 2) -> Fabric:
    """Chooses the fabric. `addresses`, from the `fabric` setting, name the subnet to use."""
    if len(nodes) == 1:
        return Fabric("single", [NodePorts(Interface("lo", IPv4Interface("127.0.0.1/8")))])
    candidates = link.with_rdma(nodes)
    first = _named(nodes, addresses) if addresses else min(candidates, key=_flaws, default=None)
    if not candidates and len(link.cable_order(link.by_pair(nodes))) == len(nodes):
        return _switchless(nodes, first or link.for_tcp(nodes), max_rails)
    if first is None or first not in candidates:
        return Fabric("tcp", [NodePorts(end) for end in first or link.for_tcp(nodes)])
    second, dropped = _second_rail(nodes, first, candidates) if max_rails > 1 else (None, [])
    rails = [first, second] if second else [first]
    ends = [NodePorts(end, [rail[rank] for rail in rails]) for rank, end in enumerate(first)]
    links = {(a, b): [[rail[a], rail[b]] for rail in rails] for a, b in itertools.combinations(range(len(nodes)), 2)}
    return Fabric("pair" if len(nodes) == 2 else "switch", ends, links, dropped)


def _switchless(nodes: Sequence[Facts], meeting: Link, max_rails: int) -> Fabric:
    """Each node is cabled to two others. The ranks meet on another network, and their data takes the cables."""
    links, dropped = {}, []
    for (a, b), candidates in link.by_pair(nodes).items():
        first = min(sorted(candidates, key=lambda rail: rail[0].name.swapcase()), key=_flaws)
        second, reasons = _second_rail([nodes[a], nodes[b]], first, candidates, one_index=False)
        links[a, b] = [first, second] if second else [first]
        dropped += reasons * (max_rails > 1)
    # NCCL spreads a collective evenly over a node's devices, so every cable gets as many rails as the poorest has.
    count = min(max_rails, *map(len, links.values()))
    links = {pair: rails[:count] for pair, rails in links.items()}
    ends = []
    for rank, interface in enumerate(meeting):
        own = [rail[pair.index(rank)] for pair, rails in links.items() if rank in pair for rail in rails]
        own.sort(key=lambda end: (end.socket, end.name.swapcase()))
        ends.append(NodePorts(interface, own, SWITCHLESS_ENV if len(nodes) == 3 else RING_ENV))
    return Fabric("mesh" if len(nodes) == 3 else "ring", ends, links, dropped)


def _flaws(rail: Link) -> tuple[bool, bool]:
    return not all(end.answers for end in rail), any(end.gid_index is None for end in rail)


def _named(nodes: Sequence[Facts], setting: str) -> Link:
    addresses = [IPv4Address(word) for word in setting.replace(",", " ").split()]
    inside = [each for each in link.shared(nodes) if any(one in each[0].address.network for one in addresses)]
    if not inside:
        raise SparkgapError(
            f"The `fabric` setting names {setting}, and not every node has an address on that subnet.",
            detail=link.listing(nodes),
            fix="correct it, or run `sparkgap config unset fabric` to have the link found at every start.",
        )
    return max(inside, key=lambda each: any(end.address.ip in addresses for end in each))


def _second_rail(
    nodes: Sequence[Facts], first: Link, candidates: list[Link], one_index: bool = True
) -> tuple[Link | None, list[str]]:
    """Returns the rail of the same sockets in the other PCI domain, or None and why it cannot be used."""
    second, reasons = [], []
    for node, end in zip(nodes, first, strict=True):
        port = next((each for each in node.rdma_ports if each.socket == end.socket and each.device != end.device), None)
        if not (port and port.socket):
            return None, []
        found = next((each for each in node.interfaces if each.name == port.name), None)
        if flaw := _why_not(found, end, one_index) if port.up else "is down":
            reasons.append(f"{node.hostname}: {port.name} {flaw}.")
        second += [found] if found else []
    if not reasons and second not in candidates:
        reasons.append(f"These are not on one subnet: {', '.join(f'{end.name} {end.address}' for end in second)}.")
    return None if reasons else second, reasons


def _why_not(second: Interface | None, first: Interface, one_index: bool) -> str:
    if second is None:
        return "has no IPv4 address"
    if first.answers and not second.answers:
        return "does not answer a full-sized ping"
    if one_index and second.gid_index != first.gid_index:  # NCCL takes one index for all of a process's devices.
        return f"has its RoCE v2 address at GID index {second.gid_index}, and {first.name} at {first.gid_index}"
    return ""
