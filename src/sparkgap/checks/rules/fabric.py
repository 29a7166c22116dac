"""Rules about the network between the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sparkgap.checks.rules.registry import RuleSet
from sparkgap.cluster.fabric import Fabric
from sparkgap.cluster.link import Link, by_pair, cable_order
from sparkgap.core.finding import Finding, Severity
from sparkgap.node.facts import Facts
from sparkgap.plan.survey import Survey


class FabricContext(NamedTuple):
    fabric: Fabric
    nodes: Sequence[Facts]
    stock_nccl: bool  # The engine's NCCL is known not to be patched.


# The findings that other addresses or MTUs would cure.
CURED_BY_NETPLAN = ("fabric-no-rdma", "fabric-one-rail", "fabric-mtu", "fabric-silent", "fabric-gid")

fabric_rule = RuleSet[[FabricContext]]()
rail_rule = RuleSet[[Link, Sequence[Facts], Fabric]]()


def findings(survey: Survey) -> list[Finding]:
    # Someone's own recipe may bring the NCCL that a ring needs; the catalog's images have the stock one.
    nodes = [node.facts for node in survey.nodes]
    return check_fabric(survey.fabric, nodes, stock_nccl=survey.recipe_file.is_ours, engine=survey.recipe.engine)


def check_fabric(fabric: Fabric, nodes: Sequence[Facts], *, stock_nccl: bool, engine: str = "") -> list[Finding]:
    found = list(fabric_rule.run(engine, FabricContext(fabric, nodes, stock_nccl)))
    for ranks, rail in fabric.rails:
        found += rail_rule.run(engine, rail, [nodes[rank] for rank in ranks], fabric)
    return found


@fabric_rule("node-named-twice")
def _named_twice(ctx: FabricContext) -> Iterator[Finding]:
    # Not by the host name alone, which machines made from one image can share.
    machines = [(node.hostname, {end.address for end in node.interfaces}) for node in ctx.nodes]
    for (a, one), (b, other) in itertools.combinations(enumerate(machines), 2):
        if one == other:
            yield Finding(
                id="node-named-twice",
                severity="error",
                message=f"Ranks {a} and {b} are the same machine, {one[0]}, and each would count on all of its memory.",
                fix="give `sparkgap init` only the other machines, each once. The one that you type it on is the head.",
            )


@fabric_rule("fabric-ring")
def _ring(ctx: FabricContext) -> Iterator[Finding]:
    if ctx.fabric.shape == "ring":
        severity: Severity = "error" if ctx.stock_nccl else "warning"
        yield Finding(
            id="fabric-ring",
            severity=severity,
            message="The nodes are cabled as a ring, where stock NCCL fails: it needs a patched one.",
            evidence="It must never connect two ranks that are not neighbours. sparkgap sets NCCL_ALGO=Ring and the"
            " variables that choose a port by subnet. Use the whole ring, with tensor or pipeline ranks but not both.",
            fix="join them through a switch, or use an image with an NCCL patched for rings.",
        )


@fabric_rule("fabric-wiring")
def _wiring(ctx: FabricContext) -> Iterator[Finding]:
    if not ctx.fabric.is_switchless:
        return
    names, order = [node.hostname for node in ctx.nodes], cable_order(ctx.fabric.links)
    if order != sorted(order):
        yield Finding(
            id="fabric-wiring",
            severity="warning",
            message="The workers are not named in the order of their cables, so NCCL would join ranks that have none.",
            fix=f"give `sparkgap init` the workers in this order: {', '.join(names[rank] for rank in order[1:])}.",
        )
    if same := [
        f"{names[a]}: {own.name} to {names[b]}: {end.name}"
        for (a, b), ((own, end), *_) in ctx.fabric.links.items()
        if own.socket == end.socket
    ]:
        yield Finding(
            id="fabric-wiring",
            severity="warning",
            message="A cable joins the same port of two nodes. NCCL may then pick a port that does not reach its peer.",
            evidence="\n".join(same),
            fix="cable port 0 of each node to port 1 of the next, and run `sparkgap init` again.",
        )


@fabric_rule("fabric-no-rdma")
def _tcp(ctx: FabricContext) -> Iterator[Finding]:
    fabric, nodes = ctx.fabric, ctx.nodes
    if fabric.shape == "tcp" and all(node.gpus for node in nodes):
        interface = fabric.ports_by_rank[0].interface.name
        cabled = all(any(port.up for port in node.rdma_ports) for node in nodes)
        fix = "plug in the QSFP cable. With none at boot a Spark hides its card, so reboot if it stays absent."
        if all(len({end.socket for end in node.interfaces if end.rdma}) > 1 for node in nodes) and by_pair(nodes):
            fix = "these nodes are only a part of a ring; use all of it, or two neighbours, or a switch."
        elif cabled:
            fix = "give the cabled ports addresses; `sparkgap init` prints the files for that."
        message = f"The ranks would talk over TCP on {interface}, many times slower than RoCE."
        yield Finding(id="fabric-no-rdma", severity="warning", message=message, fix=fix)


@fabric_rule("fabric-not-private")
def _on_the_lan(ctx: FabricContext) -> Iterator[Finding]:
    ends = [(node.hostname, ports.interface) for node, ports in zip(ctx.nodes, ctx.fabric.ports_by_rank, strict=True)]
    if len(ends) > 1 and (exposed := [f"{host}: {end.name}" for host, end in ends if end.default_route]):
        apart = "join their 10G ports by" if ctx.fabric.is_switchless else "join the nodes by a cable or"
        yield Finding(
            id="fabric-not-private",
            severity="warning",
            message="The ranks would talk on your LAN. Their ports take no key, so anyone there could read the prompts"
            " or run code in the engine.",
            evidence="\n".join(f"{name} has the default route." for name in exposed),
            fix=f"{apart} a switch of their own, or let a firewall admit only the other nodes.",
        )


@fabric_rule("fabric-one-rail")
def _dropped_rail(ctx: FabricContext) -> Iterator[Finding]:
    if ctx.fabric.dropped:
        yield Finding(
            id="fabric-one-rail",
            severity="warning",
            message="Only one of the two rails can be used, which nearly halves the link's speed.",
            evidence="\n".join(ctx.fabric.dropped),
            fix="`sparkgap init` prints netplan files that set up both; --set max_rails=1 settles for one.",
        )


@rail_rule("fabric-mtu", "fabric-silent", "fabric-gid")
def _rail(rail: Link, nodes: Sequence[Facts], fabric: Fabric) -> Iterator[Finding]:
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
        fix = "check the cable, the switch's MTU and the firewall."
        if fabric.is_switchless:
            fix = "name the workers to `sparkgap init` as the cables run, from port 0 of each to port 1 of the next."
        yield Finding(
            id="fabric-silent",
            severity="warning",
            message="A rail carries no full-sized ping.",
            evidence="\n".join(f"{name} does not answer." for name in silent),
            fix=fix,
        )
    if unlisted := [name for name, end in ends if end.gid_index is None]:
        yield Finding(
            id="fabric-gid",
            severity="warning",
            message="A rail's address is not in its RoCE v2 table, so NCCL must guess an entry.",
            evidence="\n".join(unlisted),
            fix="run `sudo netplan apply` there, or reboot it.",
        )
