"""One node as the host rules see it."""

import os
from dataclasses import dataclass

from sparkgap.cluster.node import Node, describe
from sparkgap.core.finding import Finding, Severity
from sparkgap.node import host
from sparkgap.node.host import HostState
from sparkgap.plan.launch import Plan, Rank
from sparkgap.plan.survey import NodeSurvey, Survey
from sparkgap.recipes.preparation import MODEL

CACHE_VARIABLES = ("_CACHE_DIR", "_CACHE_ROOT", "_KERNEL_CACHE", "_WORKSPACE_BASE", "XDG_CACHE_HOME")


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
        return self.node.is_spark

    @property
    def in_cluster(self) -> bool:
        return len(self.survey.nodes) > 1

    def finding(self, id: str, severity: Severity, cause: str, *, fix: str, evidence: str = "") -> Finding:
        return Finding(id=id, severity=severity, message=f"{self.name}: {cause}", fix=fix, evidence=evidence)


async def read_host(survey: Survey, plan: Plan, node: Node) -> Host:
    surveyed, rank = survey.nodes[node.rank], plan.ranks[node.rank]
    state = await node.run(
        host.read,
        owner=survey.owner,
        has_gpu=bool(surveyed.facts.gpus),
        runtime=surveyed.facts.runtime,
        local=[*rank.local_folders, *_compile_caches(surveyed, rank)],
        written=_download_folders(survey, surveyed),
    )
    return Host(survey, rank, state)


def _compile_caches(node: NodeSurvey, rank: Rank) -> list[str]:
    if not node.facts.gpus:
        return []
    if rank.container:
        return [node.facts.cache_folder]
    named = [value for name, value in rank.env.items() if name.endswith(CACHE_VARIABLES) and value.startswith("/")]
    return named or [os.path.dirname(node.facts.cache_folder)]


def lacks_model_files(node: NodeSurvey) -> bool:
    return MODEL in node.sources and bool(node.sources[MODEL].missing)


def _download_folders(survey: Survey, node: NodeSurvey) -> list[str]:
    if not (survey.model and survey.model.on_hub):
        return [node.sources[MODEL].folder] if lacks_model_files(node) else []
    snapshot = survey.model.snapshot(node.facts.hub_cache)
    return [] if node.sources[MODEL].shared else [snapshot, f"{os.path.dirname(os.path.dirname(snapshot))}/blobs"]
