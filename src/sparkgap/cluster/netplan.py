"""The netplan file that gives a node's cabled RDMA ports their addresses. Writing it needs root, so the user does."""

from collections.abc import Sequence
from ipaddress import IPv4Interface, IPv4Network
from itertools import pairwise
from typing import NamedTuple

from sparkgap.cluster import link
from sparkgap.node.facts import Facts
from sparkgap.node.network import Interface, RdmaPort

PATH = "/etc/netplan/60-sparkgap.yaml"
MTU = 9000


class Plug(NamedTuple):
    rank: int
    port: int  # counted among the node's cabled QSFP ports


def files(nodes: Sequence[Facts]) -> list[str]:
    """Returns each node's netplan file: for one cable a node, or for two that form a loop. Else it returns none."""
    ports = [_cabled_ports(node) for node in nodes]
    one_each = len(nodes) > 1 and all(len(own) == 1 for own in ports)
    # A segment is all that one cable, or one switch, joins.
    segments = [[Plug(rank, 0) for rank in range(len(nodes))]] if one_each else list(map(list, loop_cables(nodes)))
    taken = [each.address.network for node in nodes for each in node.interfaces]
    private = (IPv4Network(f"{start}.{third}.0/24") for start in ("192.168", "10.200") for third in range(200, 250))
    free = (subnet for subnet in private if not any(subnet.overlaps(other) for other in taken))
    addresses: list[dict[str, IPv4Interface]] = [{} for _ in nodes]
    for plugs in segments:
        for rail in zip(*(ports[rank][port] for rank, port in plugs), strict=False):
            ends = [_interface(nodes[plug.rank], port) for plug, port in zip(plugs, rail, strict=True)]
            if not (one_each or _has_own_subnet(nodes, ends)):
                ends = [None] * len(ends)
            for plug, port, address in zip(plugs, rail, _addresses(nodes, ends, next(free)), strict=True):
                addresses[plug.rank][port.name] = address
    return list(map(_text, addresses)) if segments else []


def loop_cables(nodes: Sequence[Facts]) -> list[tuple[Plug, Plug]]:
    """The cables of three or more nodes that have two each and no switch. Empty for any other wiring.

    A cable shows its ends only once it has addresses that answer. The rest are taken to run as they should: from port
    0 of each node to port 1 of the next.
    """
    ports = [_cabled_ports(node) for node in nodes]
    on_a_switch = any(all(end.answers for end in rail) for rail in link.with_rdma(nodes))
    if len(nodes) < 3 or on_a_switch or any(len(own) != 2 for own in ports):
        return []
    plugs = [{rail.name: Plug(rank, n) for n in (0, 1) for rail in own[n]} for rank, own in enumerate(ports)]
    seen = {
        (plugs[a][own.name], plugs[b][end.name])
        for (a, b), rails in link.by_pair(nodes).items()
        for own, end in rails
        if own.name in plugs[a] and end.name in plugs[b] and end.answers and _has_own_subnet(nodes, [own, end])
    }
    if len(seen) == len(nodes):
        return sorted(seen)
    around = [*range(len(nodes)), 0]
    for order in (around, around[::-1]):
        cables = [(Plug(a, 0), Plug(b, 1)) for a, b in pairwise(order)]
        if seen <= {(min(cable), max(cable)) for cable in cables}:
            return cables
    return []


def _cabled_ports(node: Facts) -> list[list[RdmaPort]]:
    """The rails of each of the node's cabled QSFP ports."""
    rails = sorted((port for port in node.rdma_ports if port.up), key=lambda port: port.name.swapcase())
    return [[rail for rail in rails if rail.socket == socket] for socket in sorted({rail.socket for rail in rails})]


def _interface(node: Facts, port: RdmaPort) -> Interface | None:
    return next((each for each in node.interfaces if each.name == port.name), None)


def _has_own_subnet(nodes: Sequence[Facts], ends: Sequence[Interface | None]) -> bool:
    """Whether no other interface is on the subnets of a rail's ends. With no switch, that is how a port is chosen."""
    subnets = {end.address.network for end in ends if end}
    return all(each in ends for node in nodes for each in node.interfaces if each.address.network in subnets)


def _addresses(nodes: Sequence[Facts], ends: Sequence[Interface | None], free: IPv4Network) -> list[IPv4Interface]:
    """Each end's address on one rail. Existing ones stay, since SSH and the saved settings may rely on them."""
    own = [end.address if end else None for end in ends]
    subnet = next((each.network for each in own if each and each.network.num_addresses >= len(ends) + 2), free)
    used = {each.address.ip for node in nodes for each in node.interfaces}
    unused = (IPv4Interface((host, subnet.prefixlen)) for host in subnet.hosts() if host not in used)
    return [each if each and each.network == subnet else next(unused) for each in own]


def _text(addresses: dict[str, IPv4Interface]) -> str:
    lines = ["network:", "  version: 2", "  ethernets:"]
    for name, address in addresses.items():
        lines += [f"    {name}:", f"      addresses: [{address}]", f"      mtu: {MTU}"]
        lines += ["      dhcp4: false", "      link-local: []"]
    return "\n".join(lines) + "\n"
