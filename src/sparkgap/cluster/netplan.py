"""The netplan file that gives a node's cabled RDMA ports their addresses. Writing it needs root, so the user does."""

from collections.abc import Sequence
from ipaddress import IPv4Interface, IPv4Network

from sparkgap.node.facts import Facts
from sparkgap.node.network import RdmaPort

PATH = "/etc/netplan/60-sparkgap.yaml"
MTU = 9000


def _cabled_ports(node: Facts) -> list[RdmaPort]:
    """The rails of the node's one cabled socket. Empty if it has two cables, since the wiring is then unknown."""
    cabled = sorted((port for port in node.rdma_ports if port.up), key=lambda port: port.name.swapcase())
    return cabled if len({port.socket for port in cabled}) == 1 else []


def files(nodes: Sequence[Facts]) -> list[str]:
    """Returns each node's netplan file, or no files unless every node has exactly one cable."""
    if len(nodes) == 1 or not all(cabled := [_cabled_ports(node) for node in nodes]):
        return []
    taken = [each.address.network for node in nodes for each in node.interfaces]
    private = (IPv4Network(f"{start}.{third}.0/24") for start in ("192.168", "10.200") for third in range(200, 250))
    free = (subnet for subnet in private if not any(subnet.overlaps(other) for other in taken))
    rails = [_addresses(nodes, ports, next(free)) for ports in zip(*cabled, strict=False)]
    return [_text(ports, [rail[rank] for rail in rails]) for rank, ports in enumerate(cabled)]


def _addresses(nodes: Sequence[Facts], ports: Sequence[RdmaPort], free: IPv4Network) -> list[IPv4Interface]:
    """Each node's address on one rail. Existing ones stay, since SSH and the saved settings may rely on them."""
    own = [
        next((each.address for each in node.interfaces if each.name == port.name), None)
        for node, port in zip(nodes, ports, strict=True)
    ]
    subnet = next((each.network for each in own if each and each.network.num_addresses >= len(nodes) + 2), free)
    used = {each.address.ip for node in nodes for each in node.interfaces}
    unused = (IPv4Interface((host, subnet.prefixlen)) for host in subnet.hosts() if host not in used)
    return [each if each and each.network == subnet else next(unused) for each in own]


def _text(ports: list[RdmaPort], addresses: list[IPv4Interface]) -> str:
    lines = ["network:", "  version: 2", "  ethernets:"]
    for port, address in zip(ports, addresses, strict=False):
        lines += [f"    {port.name}:", f"      addresses: [{address}]", f"      mtu: {MTU}"]
        lines += ["      dhcp4: false", "      link-local: []"]
    return "\n".join(lines) + "\n"
