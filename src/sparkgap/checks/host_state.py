"""One node as the host rules see it."""

import os
from dataclasses import dataclass

from sparkgap.cluster.node import Node, describe
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.value import Value
from sparkgap.plan.launch import Plan, Rank
from sparkgap.plan.survey import NodeSurvey, Survey
from sparkgap.recipes.preparation import MODEL

CACHE_VARIABLES = ("_CACHE_DIR", "_CACHE_ROOT", "_KERNEL_CACHE", "_WORKSPACE_BASE", "XDG_CACHE_HOME")


class Gpu(Value):
    clock_mhz: int | None = None
    ceiling_mhz: int | None = None
    busy_percent: int | None = None


class GpuUser(Value):
    pid: int
    name: str
    mib: int | None = None


class HostState(Value):
    """What `node/host.py` reads. The defaults are those of a node that was not asked, and trouble no rule."""

    kernel: str = ""
    boot_options: list[str] = []
    driver: str = ""
    meminfo: dict[str, int] = {}
    earlyoom: bool = False
    interface_names: list[str] = []
    gpu_toolkit: bool = True
    gpus: list[Gpu] = []
    gpu_users: list[GpuUser] = []
    containers: dict[str, str] = {}  # the image of each that runs
    filesystems: dict[str, str] = {}
    unwritable: list[str] = []
    other_owners: list[str] = []


@dataclass(frozen=True)
class Host:
    survey: Survey
    rank: Rank
    state: HostState

    @property
    def node(self) -> NodeSurvey:
        return self.survey.nodes[self.rank.rank]

    @property
    def name(self) -> str:
        return describe(self.rank.rank, self.rank.host)

    @property
    def is_spark(self) -> bool:
        return is_spark(self.node)

    @property
    def in_cluster(self) -> bool:
        return len(self.survey.nodes) > 1

    def finding(self, id: str, severity: Severity, cause: str, *, fix: str, evidence: str = "") -> Finding:
        return Finding(id=id, severity=severity, message=f"{self.name}: {cause}", fix=fix, evidence=evidence)


def is_spark(node: NodeSurvey) -> bool:
    """Several makers sell the machine, so it is known by its GPU."""
    return any("GB10" in name for name in node.facts.gpus)


async def read_host(survey: Survey, plan: Plan, node: Node) -> Host:
    surveyed, rank = survey.nodes[node.rank], plan.ranks[node.rank]
    state = await node.call(
        "host",
        owner=survey.owner,
        has_gpu=bool(surveyed.facts.gpus),
        runtime=surveyed.facts.runtime,
        local=[*rank.local_folders, *_compile_caches(surveyed, rank)],
        written=_download_folders(survey, surveyed),
    )
    return Host(survey, rank, HostState.model_validate(state))


def _compile_caches(node: NodeSurvey, rank: Rank) -> list[str]:
    if not node.facts.gpus:
        return []
    if rank.container:
        return [node.facts.cache_folder]
    named = [value for name, value in rank.env.items() if name.endswith(CACHE_VARIABLES) and value.startswith("/")]
    return named or [os.path.dirname(node.facts.cache_folder)]


def _download_folders(survey: Survey, node: NodeSurvey) -> list[str]:
    if not (survey.checkpoint and survey.checkpoint.on_hub):
        return [node.model_folder] if node.missing else []
    snapshot = survey.checkpoint.snapshot(node.facts.hub_cache)
    return [] if node.sources[MODEL].shared else [snapshot, f"{os.path.dirname(os.path.dirname(snapshot))}/blobs"]
