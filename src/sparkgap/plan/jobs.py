"""The work that stands between the nodes as they were found and a launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sparkgap.cluster.facts import Disk, Facts
from sparkgap.core.value import gib
from sparkgap.plan import images
from sparkgap.plan.derived import DerivedFolder
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey
from sparkgap.recipes.preparation import MODEL, OVERLAID

Kind = Literal["install", "pull", "build", "send image", "download", "copy", "make", "deliver"]
Store = Literal["cache", "hub", "images"]


@dataclass(eq=False)
class Job:
    kind: Kind
    node: int  # whose disk it fills
    summary: str
    disk: Store = "cache"
    size: int = 0
    size_is_a_bound: bool = False
    name: str = ""  # of the source or product
    rank: int = 0  # whose product it is
    after: list["Job"] = field(default_factory=list)
    in_container: bool = False

    @property
    def gives_engine(self) -> bool:
        return self.kind in ("install", "pull", "build", "send image")


def jobs(survey: Survey, plan: Plan) -> list[Job]:
    """Each comes after those that it waits for."""
    return _Finder(survey, plan).find()


def by_filesystem(facts: Facts, work: Sequence[Job]) -> list[tuple[list[Disk], list[Job]]]:
    """One node's jobs that take room, with the folders that they fill, for each filesystem."""
    grouped: dict[int, list[Job]] = {}
    for job in (job for job in work if job.size and job.disk in facts.disks):
        grouped.setdefault(facts.disks[job.disk].device, []).append(job)
    return [(list(dict.fromkeys(facts.disks[job.disk] for job in here)), here) for here in grouped.values()]


class _Finder:
    def __init__(self, survey: Survey, plan: Plan) -> None:
        self.survey, self.plan = survey, plan
        self.found: dict[tuple[str, int], Job] = {}

    def find(self) -> list[Job]:
        for rank in self.plan.ranks:
            self.engine(rank.rank)
        # Workers first: what the head makes for them is on its way while it makes its own.
        for rank in reversed(self.plan.ranks):
            self.want(rank.reads, rank.rank, rank.rank)
        return list(self.found.values())

    def keep(self, what: str, job: Job) -> list[Job]:
        return [self.found.setdefault((what, job.node), job)]

    def engine(self, node: int) -> list[Job]:
        recipe, survey = self.plan.recipe, self.survey
        if not recipe.docker_image:
            needed = recipe.requirements and not survey.nodes[node].facts.engine_present
            return self.keep("", Job("install", node, f"install {' '.join(recipe.requirements)}")) if needed else []
        if images.on_node(survey, node)[1]:
            return []
        image, size = recipe.docker_image, int(recipe.image_gb * 1e9)
        if not images.pulls_itself(survey, node):
            size = size or sum(each.size for each in survey.nodes[0].facts.images.values())
            job = Job("send image", node, f"copy {image} from the head", "images", size, after=self.engine(0))
        elif survey.extras.dockerfile:
            job = Job("build", node, f"build {survey.extras.dockerfile}", "images", size)
        else:
            job = Job("pull", node, f"pull {image}", "images", size)
        return self.keep("", job)

    def want(self, names: list[str], rank: int, node: int) -> list[Job]:
        """The jobs after which the node has these."""
        made, waits = self.survey.derived_folders[rank], []
        for name in self.survey.with_linked(names, rank, node):
            if name in made:
                waits += self.derived(made[name], rank, node)
            elif name in self.survey.sources:
                waits += self.source(name, node)
        return waits

    def source(self, name: str, node: int) -> list[Job]:
        on_head = self.source(name, 0) if node else []
        source_files = self.survey.nodes[node].sources[name]
        if not (source_files.missing or source_files.unverified):
            return []
        size, what = sum(file.size for file in source_files.missing), "model" if name == MODEL else name
        summary = f"{'copy' if node else 'download'} {len(source_files.missing)} {what} files, {gib(size)}"
        if source_files.shared:
            summary, size = f"find the {what} files in {source_files.folder}", 0
        elif not source_files.missing:
            summary = f"verify {len(source_files.unverified)} {what} files"
        disk: Store = "hub" if self.survey.sources[name].on_hub else "cache"
        job = Job(
            "copy" if node else "download", node, summary, disk, max(size - source_files.begun_bytes, 0), name=name
        )
        job.after = on_head if source_files.shared else []  # A copy follows the download byte by byte instead.
        return self.keep(source_files.folder + name, job)

    def derived(self, derived: DerivedFolder, rank: int, node: int) -> list[Job]:
        if (folder := self.survey.folder(derived.name, rank, node)) in self.survey.nodes[node].made:
            return []
        if node and not derived.on_each_node:
            job = Job("deliver", node, f"copy {derived.name} from the head", after=self.want([derived.name], rank, 0))
        else:
            summary = derived.title[0].lower() + derived.title[1:] + f" for rank {rank}" * derived.per_rank
            job = Job("make", node, summary, after=self.want(list(derived.needs), rank, node))
            job.after += self.engine(node) if derived.by_image else []
            job.in_container = derived.in_container
        job.name, job.rank, job.size = derived.name, rank, derived.size
        if derived.name == OVERLAID:  # Which shards it rewrites is known only once they are there.
            job.size = sum(file.size for file in self.survey.nodes[node].sources[MODEL].files)
            job.size_is_a_bound = True
        return self.keep(folder, job)
