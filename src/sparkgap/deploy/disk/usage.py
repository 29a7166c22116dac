"""Reads what every node keeps, and which launches use it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from sparkgap.cluster.node import Node
from sparkgap.core.errors import NodeError, SparkgapError
from sparkgap.deploy.disk.launches import Known, Launch, from_use
from sparkgap.deploy.disk.verdicts import InScope, Item, Keeps, judge
from sparkgap.node import inventory
from sparkgap.node.disk import own_folder
from sparkgap.node.inventory import Inventory
from sparkgap.node.things import repositories, repository_key
from sparkgap.state.deployment import Deployment


@dataclass
class Usage:
    launches: list[Launch]
    problems: list[SparkgapError]  # While there is one, nothing may be removed.
    inventories: dict[str, Inventory] = field(default_factory=dict)  # by host
    others: dict[str, list[Launch]] = field(default_factory=dict)  # by host, what other homes and heads use there
    unread: list[SparkgapError] = field(default_factory=list)  # why a node, or its images, are left out
    warnings: list[str] = field(default_factory=list)

    def items(self, keeps: Keeps = lambda launch: launch.why != "past", scope: InScope = lambda *_: True) -> list[Item]:
        things = {host: found.things for host, found in self.inventories.items()}
        items = judge(things, self.launches, self.others, keeps, scope)
        for item in items:
            if self.problems and item.can_go:
                item.held = "what needs it cannot be told"
        return items


async def read_usage(known: Known, nodes: Sequence[Node]) -> Usage:
    keys = {key for launch in known.launches for key in launch.keys}
    # The listings tell which models an earlier release served, which left no other record.
    listed = (unquote(path.stem).partition("@")[0] for path in own_folder("cache").glob("listings/*.json"))
    names = sorted(repositories(keys) | set(map(repository_key, listed)))
    images = sorted(key.removeprefix("image:") for key in keys if key.startswith("image:"))

    async def read(node: Node) -> Inventory | NodeError:
        try:
            return await node.run(inventory.read, names, images)
        except NodeError as error:
            if not node.rank:
                raise
            return error

    usage = Usage(list(known.launches), list(known.problems))
    for node, found in zip(nodes, await asyncio.gather(*map(read, nodes)), strict=True):
        if not isinstance(found, NodeError):
            if all(found.machine != each.machine for each in usage.inventories.values()):
                add_node(usage, known, node, found)
        elif node.host in known.former_workers:
            usage.warnings.append(f"{found.cause} It is no longer in the cluster, and is left out.")
        else:
            usage.unread.append(found)
    return usage


def add_node(usage: Usage, known: Known, node: Node, found: Inventory) -> None:
    usage.inventories[node.host] = found
    usage.unread += [SparkgapError(f"{node.name}: its images are left out: {each}") for each in found.complaints]
    home, others = Deployment().owner, usage.others.setdefault(node.host, [])
    for use in found.uses:
        if use.home != home:
            others.append(Launch(f"{use.recipe} of {use.where}", "", "elsewhere", frozenset(use.keys), use.time))
        elif all(launch.use != use.id for launch in usage.launches):  # The node was away when the head forgot it.
            usage.launches.append(from_use(use, "past"))
    for run, keys in found.running.items():
        if run.rpartition("-rank")[0] not in known.live_runs:
            others.append(Launch(f"the rank {run}", "", "running", frozenset(keys)))
    for path in found.unreadable:
        cause = f"{node.name}: {path} is damaged, or a later release wrote it."
        usage.problems.append(
            SparkgapError(cause, fix="upgrade sparkgap; or delete it, and that launch's files may go.")
        )
