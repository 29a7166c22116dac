"""What is wrong with the way between the ranks."""

from collections.abc import Iterator, Sequence

from sparkgap.cluster.fabric import Fabric
from sparkgap.cluster.link import Link
from sparkgap.core.finding import Finding, Severity
from sparkgap.node.facts import Facts
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey


def findings(survey: Survey, plan: Plan) -> list[Finding]:
    # Someone's own recipe may bring the NCCL that a ring needs; the catalog's images have the stock one.
    return list(judge(survey.fabric, [node.facts for node in survey.nodes], stock_nccl=survey.recipe_file.in_catalog))


def judge(fabric: Fabric, nodes: Sequence[Facts], *, stock_nccl: bool) -> Iterator[Finding]:
    if fabric.shape == "ring":
        severity: Severity = "error" if stock_nccl else "warning"
        yield Finding(
            id="fabric-ring",
            severity=severity,
            message="The nodes are cabled as a ring, where stock NCCL fails: it needs a patched one.",
            evidence="Each node shares an RDMA subnet with two neighbours, and none joins them all.",
            fix="join them through a switch, or use an image with an NCCL patched for rings and set its NCCL_IB_HCA.",
        )
    if fabric.shape == "tcp" and all(node.gpus for node in nodes):
        interface = fabric.ports_by_rank[0].interface.name
        cabled = all(any(port.up for port in node.rdma_ports) for node in nodes)
        yield Finding(
            id="fabric-no-rdma",
            severity="warning",
            message=f"The ranks would talk over TCP on {interface}, many times slower than RoCE.",
            fix="give the cabled ports addresses; `sparkgap init` prints the files for that."
            if cabled
            else "plug in the QSFP cable. With none at boot a Spark hides its card, so reboot if it stays absent.",
        )
    if fabric.dropped:
        yield Finding(
            id="fabric-one-rail",
            severity="warning",
            message="Only one of the two rails can be used, which nearly halves the link's speed.",
            evidence="\n".join(fabric.dropped),
            fix="`sparkgap init` prints netplan files that set up both; --set max_rails=1 settles for one.",
        )
    for rail in fabric.rails:
        yield from _rail(rail, nodes)


def _rail(rail: Link, nodes: Sequence[Facts]) -> Iterator[Finding]:
    ends = [(f"{node.hostname}: {end.name}", end) for node, end in zip(nodes, rail, strict=True)]
    if len({end.mtu for end in rail}) > 1:
        yield Finding(
            id="fabric-mtu",
            severity="warning",
            message="The ends of a rail have different MTUs, which makes RDMA transfers time out.",
            evidence="\n".join(f"{name} has {end.mtu}." for name, end in ends),
            fix="give them the same one for good; `sparkgap init` prints netplan files for that.",
        )
    if silent := [name for name, end in ends if not end.answers]:
        yield Finding(
            id="fabric-silent",
            severity="warning",
            message="A rail carries no full-sized ping from the head.",
            evidence="\n".join(f"{name} does not answer." for name in silent),
            fix="check the cable, the switch's MTU and the firewall.",
        )
    if unlisted := [name for name, end in ends if end.gid_index is None]:
        yield Finding(
            id="fabric-gid",
            severity="warning",
            message="A rail's address is not in its RoCE v2 table, so NCCL must guess an entry.",
            evidence="\n".join(unlisted),
            fix="run `sudo netplan apply` there, or reboot it.",
        )
