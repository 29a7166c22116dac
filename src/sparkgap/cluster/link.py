"""The subnets that join all the nodes."""

import itertools
from collections.abc import Collection, Sequence

from sparkgap.core.errors import SparkgapError
from sparkgap.node.facts import Facts
from sparkgap.node.network import Interface

# One interface a node, in rank order.
Link = list[Interface]


def shared(nodes: Sequence[Facts]) -> list[Link]:
    return [link for own in nodes[0].interfaces if (link := _subnet_of(own, nodes))]


def with_rdma(nodes: Sequence[Facts]) -> list[Link]:
    return [link for link in shared(nodes) if all(end.rdma for end in link)]


def by_pair(nodes: Sequence[Facts]) -> dict[tuple[int, int], list[Link]]:
    """The RDMA links of each pair of ranks that has any."""
    pairs = itertools.combinations(range(len(nodes)), 2)
    return {(a, b): links for a, b in pairs if (links := with_rdma([nodes[a], nodes[b]]))}


def cable_order(pairs: Collection[tuple[int, int]]) -> list[int]:
    """The ranks along the closed loop of cables that begins at the head. Empty if these pairs form none."""
    order = [0]
    while True:
        neighbours = sorted(sum(pair) - order[-1] for pair in pairs if order[-1] in pair)
        if len(neighbours) != 2:
            return []
        if not (ahead := [rank for rank in neighbours if rank not in order]):
            return order
        order.append(ahead[0])


def to_ping(nodes: Sequence[Facts]) -> dict[int, list[Link]]:
    """By rank, the links that it is to try: the head its own, and a worker those whose subnet the head is not on."""
    heads = {each.address.network for each in nodes[0].interfaces}
    found: dict[int, list[Link]] = {}
    for (rank, _), links in by_pair(nodes).items():
        for link in (link for link in links if not rank or link[0].address.network not in heads):
            found.setdefault(rank, []).append(link)
    return found


def for_tcp(nodes: Sequence[Facts]) -> Link:
    """The link for nodes that share no RDMA subnet: the interfaces that SSH uses, else any shared subnet."""
    if link := _used_by_ssh(nodes) or next(iter(shared(nodes)), None):
        return link
    fix = "give the ports that join them addresses in one subnet; `sparkgap init` prints the files for that."
    if cable_order(by_pair(nodes)):
        fix = "with no switch the ranks meet over the 10G ports, so join those on one network."
    raise SparkgapError("The nodes share no IPv4 subnet.", detail=listing(nodes), fix=fix)


def listing(nodes: Sequence[Facts]) -> str:
    return "\n".join(f"{node.hostname}: {', '.join(str(i.address) for i in node.interfaces)}" for node in nodes)


def _subnet_of(own: Interface, nodes: Sequence[Facts]) -> Link | None:
    def inside(node: Facts) -> list[Interface]:
        return sorted((i for i in node.interfaces if i.address.network == own.address.network), key=lambda i: i.name)

    # The two rails may share a subnet, and are then paired in the order of their names.
    place = inside(nodes[0]).index(own)
    ends = [next(iter(inside(node)[place:]), own) for node in nodes]
    # Loopback and docker0 are on every node, with the same address.
    return ends if len({end.address for end in ends}) == len(nodes) else None


def _used_by_ssh(nodes: Sequence[Facts]) -> Link | None:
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
