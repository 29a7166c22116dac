"""Chooses the interface on each node that the ranks talk over."""

from collections.abc import Sequence
from ipaddress import IPv4Interface

from sparkgap.cluster.facts import Facts, Interface
from sparkgap.errors import SparkgapError

LOOPBACK = Interface(name="lo", address=IPv4Interface("127.0.0.1/8"))


def choose(nodes: Sequence[Facts]) -> list[Interface]:
    """One interface a node: a subnet with RDMA on all of them, else the way SSH took, else any shared subnet."""
    if len(nodes) == 1:
        return [LOOPBACK]
    shared = [link for own in nodes[0].interfaces if (link := _subnet_of(own, nodes))]
    with_rdma = [link for link in shared if all(end.rdma for end in link)]
    if link := next(iter(with_rdma), None) or _way_of_ssh(nodes) or next(iter(shared), None):
        return link
    raise SparkgapError(
        "The nodes share no IPv4 subnet.",
        detail="\n".join(f"{node.hostname}: {', '.join(str(i.address) for i in node.interfaces)}" for node in nodes),
        fix="give the ports that join them addresses in one subnet.",
    )


def _subnet_of(own: Interface, nodes: Sequence[Facts]) -> list[Interface] | None:
    ends = [next((i for i in node.interfaces if i.address.network == own.address.network), own) for node in nodes]
    # Loopback and docker0 are on every node, with the same address.
    return ends if len({end.address for end in ends}) == len(nodes) else None


def _way_of_ssh(nodes: Sequence[Facts]) -> list[Interface] | None:
    pairs = [node.ssh_addresses or ("", "") for node in nodes[1:]]
    if len({head for head, _ in pairs}) > 1:
        return None
    addresses = [pairs[0][0], *(own for _, own in pairs)]
    ends = [
        end
        for node, address in zip(nodes, addresses, strict=True)
        if (end := next((i for i in node.interfaces if str(i.address.ip) == address), None))
    ]
    # A tunnel arrives on loopback, which joins two ranks only on one machine.
    tunnelled = any(end.address.is_loopback for end in ends) and len({node.hostname for node in nodes}) > 1
    return ends if len(ends) == len(nodes) and not tunnelled else None
