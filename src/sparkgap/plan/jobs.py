"""The work that the nodes still need before a launch. `deploy/prepare/` has a handler for each class of job."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from sparkgap.core.value import gib
from sparkgap.node.facts import Disk, Facts
from sparkgap.plan.derived import DerivedFolder
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey
from sparkgap.recipes.preparation import MODEL, OVERLAID, Step

Store = Literal["cache", "hub", "images"]


@dataclass(eq=False)
class Job:
    node: int  # whose disk it fills
    summary: str
    _: KW_ONLY
    disk: Store = "cache"
    size: int = 0
    size_is_a_bound: bool = False
    after: list["Job"] = field(default_factory=list)
    runs_code: bool = False  # the recipe's or the user's, which may take much memory


class EngineJob(Job):
    """Gives a node the engine."""


class Install(EngineJob): ...


class PullImage(EngineJob): ...


class BuildImage(EngineJob): ...


class ApplyMods(EngineJob): ...


class SendImage(EngineJob): ...


@dataclass(eq=False)
class Download(Job):
    source: str


@dataclass(eq=False)
class Copy(Job):
    """Copies a source's files from the head."""

    source: str


@dataclass(eq=False)
class Make(Job):
    derived: DerivedFolder
    rank: int  # whose folder it is


@dataclass(eq=False)
class Deliver(Job):
    """Copies a folder that the head has made."""

    derived: DerivedFolder


def find_jobs(survey: Survey, plan: Plan) -> list[Job]:
    """Returns the jobs that the plan still needs, each after those that it waits for."""
    finder = _Finder(survey)
    for rank in plan.ranks:
        finder.engine(rank.rank)
    # Workers first: what the head makes for them is on its way while it makes its own.
    for rank in reversed(plan.ranks):
        finder.want(rank.reads, rank.rank, rank.rank)
    return list(finder.found.values())


def by_filesystem(facts: Facts, jobs: Sequence[Job]) -> list[tuple[list[Disk], list[Job]]]:
    """Groups one node's jobs that take room by filesystem, each group with the folders that it fills."""
    grouped: dict[int, list[Job]] = {}
    for job in (job for job in jobs if job.size and job.disk in facts.disks):
        grouped.setdefault(facts.disks[job.disk].device, []).append(job)
    return [(list(dict.fromkeys(facts.disks[job.disk] for job in here)), here) for here in grouped.values()]


class _Finder:
    """Each method returns the jobs after which a node has something, which is none if it has it already."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.found: dict[tuple[str, int], Job] = {}

    def once(self, what: str, job: Job) -> list[Job]:
        return [self.found.setdefault((what, job.node), job)]

    def engine(self, node: int) -> list[Job]:
        survey, recipe = self.survey, self.survey.recipe
        if not recipe.docker_image:
            needed = recipe.requirements and not survey.nodes[node].facts.engine_present
            return self.once("", Install(node, f"install {' '.join(recipe.requirements)}")) if needed else []
        if survey.image(node)[1]:
            return []
        if not survey.pulls_image(node):
            size = int(recipe.image_gb * 1e9) or max(
                [0, *(each.size for each in survey.nodes[0].facts.images.values())]
            )
            summary = f"copy {survey.image_name} from the head"
            return self.once("", SendImage(node, summary, disk="images", size=size, after=self.engine(0)))
        if survey.image_name == recipe.docker_image:
            return self.base_image(node)
        names = ", ".join(mod.name for mod in survey.mods if mod.changes_image)
        summary = f"apply {names} to {recipe.docker_image}"
        return self.once("mods", ApplyMods(node, summary, after=self.base_image(node), runs_code=True))

    def base_image(self, node: int) -> list[Job]:
        recipe, dockerfile = self.survey.recipe, self.survey.common.dockerfile
        if recipe.docker_image in self.survey.nodes[node].facts.images:
            return []
        size = int(recipe.image_gb * 1e9)
        if dockerfile:
            return self.once("", BuildImage(node, f"build {dockerfile}", disk="images", size=size, runs_code=True))
        return self.once("", PullImage(node, f"pull {recipe.docker_image}", disk="images", size=size))

    def want(self, names: Sequence[str], rank: int, node: int) -> list[Job]:
        derived, jobs = self.survey.derived_folders[rank], []
        for name in self.survey.with_linked(names, rank, node):
            if name in derived:
                jobs += self.derived(derived[name], rank, node)
            elif name in self.survey.sources:
                jobs += self.source(name, node)
        return list(dict.fromkeys(jobs))

    def source(self, name: str, node: int) -> list[Job]:
        on_head = self.source(name, 0) if node else []
        files = self.survey.nodes[node].sources[name]
        if not (files.missing or files.unverified):
            return []
        size = sum(file.size for file in files.missing)
        summary = f"{'copy' if node else 'download'} {len(files.missing)} {name} files, {gib(size)}"
        if files.shared:
            summary, size = f"find the {name} files in {files.folder}", 0
        elif not files.missing:
            summary = f"verify {len(files.unverified)} {name} files"
        disk: Store = "hub" if self.survey.sources[name].on_hub else "cache"
        job = (Copy if node else Download)(node, summary, name, disk=disk, size=max(size - files.begun_bytes, 0))
        job.after = on_head if files.shared else []  # A copy follows the download byte by byte instead.
        return self.once(files.folder + name, job)

    def derived(self, derived: DerivedFolder, rank: int, node: int) -> list[Job]:
        if (folder := self.survey.folder(derived.name, rank, node)) in self.survey.nodes[node].made:
            return []
        if known := self.found.get((folder, node)):
            return [known]
        if node and not derived.on_each_node:
            on_head = self.want([derived.name], rank, 0)
            job: Job = Deliver(node, f"copy {derived.name} from the head", derived, after=on_head)
        else:
            summary = derived.title[0].lower() + derived.title[1:] + f" for rank {rank}" * derived.per_rank
            after = self.want(derived.needs, rank, node) + (self.engine(node) if derived.by_image else [])
            runs_code = isinstance(derived.how, Step) and bool(derived.how.run)
            job = Make(node, summary, derived, rank, after=after, runs_code=runs_code)
        job.size = derived.size
        if derived.name == OVERLAID:  # Which shards it rewrites is known only once they are there.
            job.size = sum(file.size for file in self.survey.nodes[node].sources[MODEL].files)
            job.size_is_a_bound = True
        return self.once(folder, job)
