"""The netplan file that gives a node's cabled RDMA ports their addresses. Writing it needs root, so the user does."""

from collections.abc import Sequence
from ipaddress import IPv4Network

from sparkgap.cluster.facts import Facts, RdmaPort

PATH = "/etc/netplan/60-sparkgap.yaml"
MTU = 9000


def _twins(node: Facts) -> list[RdmaPort]:
    """The rails of the node's one cabled socket. With two cables the wiring is not ours to guess."""
    cabled = sorted((port for port in node.rdma_ports if port.up), key=lambda port: port.name.swapcase())
    return cabled if len({port.socket for port in cabled}) == 1 else []


def files(nodes: Sequence[Facts]) -> list[str]:
    """One text a node, or none at all unless every node has one cable."""
    if len(nodes) == 1 or not all(twins := [_twins(node) for node in nodes]):
        return []
    taken = [each.address.network for node in nodes for each in node.interfaces if not each.rdma]
    private = (IPv4Network(f"{start}.{third}.0/24") for start in ("192.168", "10.200") for third in range(200, 250))
    free = [subnet for subnet in private if not any(subnet.overlaps(other) for other in taken)]
    return [_text(rank, ports, free) for rank, ports in enumerate(twins)]


def _text(rank: int, ports: list[RdmaPort], subnets: list[IPv4Network]) -> str:
    lines = ["network:", "  version: 2", "  ethernets:"]
    for port, subnet in zip(ports, subnets, strict=False):
        lines += [f"    {port.name}:", f"      addresses: [{subnet[rank + 1]}/24]", f"      mtu: {MTU}"]
        lines += ["      dhcp4: false", "      link-local: []"]
    return "\n".join(lines) + "\n"
