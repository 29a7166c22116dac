"""Whether the work before a launch fits the disks, and may be done now."""

from collections.abc import Iterator, Mapping, Sequence

from sparkgap.checks.rules.registry import RuleSet
from sparkgap.cluster.node import describe
from sparkgap.core.finding import Finding
from sparkgap.core.value import gib
from sparkgap.plan.jobs import EngineJob, Job, by_filesystem
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey
from sparkgap.recipes.recipe import Recipe

HEAVY_BYTES = 2**30
# A Spark that serves DeepSeek has under 7 GiB left.
TIGHT_BYTES = 16 * 2**30
KEPT_FREE_BYTES = 4 * 2**30  # as in sparkgap_vllm.disk_cache.store
MOVED_BY = {"cache": "XDG_CACHE_HOME", "hub": "HF_HOME", "images": "the container runtime's data folder"}

job_rule = RuleSet[[Survey, int, Sequence[Job]]]()  # These get a node's number, and the jobs on that node.
image_rule = RuleSet[[Recipe, Mapping[str, str]]]()  # These get the labels of the image on the head.


def findings(survey: Survey, plan: Plan, work: Sequence[Job]) -> list[Finding]:
    found: list[Finding] = []
    for node in range(len(survey.nodes)):
        own = [job for job in work if job.node == node]
        found += job_rule.run(plan.recipe.engine, survey, node, own)
    if image := survey.nodes[0].facts.images.get(plan.recipe.docker_image):
        found += image_rule.run(plan.recipe.engine, plan.recipe, image.labels)
    return found


@job_rule("disk-space")
def _disks(survey: Survey, node: int, work: Sequence[Job]) -> Iterator[Finding]:
    surveyed = survey.nodes[node]
    for disks, here in by_filesystem(surveyed.facts, work):
        most, least = sum(job.size for job in here), sum(job.size for job in here if not job.size_is_a_bound)
        if most > (free := disks[0].free_bytes):
            needed = gib(least) if least > free else f"up to {gib(most)}"
            yield Finding(
                id="disk-space",
                severity="error" if least > free else "warning",
                message=f"{describe(node, surveyed.host)}: it needs {needed} more on disk, and {gib(free)} is free.",
                evidence="\n".join(f"{gib(job.size)}: {job.summary}" for job in here),
                fix=f"make room for {' and '.join(disk.folder for disk in disks)}, "
                f"or put {' or '.join(sorted({MOVED_BY[job.disk] for job in here}))} on another disk.",
            )


@job_rule("disk-cache")
def _disk_cache(survey: Survey, node: int, work: Sequence[Job]) -> Iterator[Finding]:
    surveyed, size = survey.nodes[node], survey.settings.get("disk_cache")
    facts, is_used = surveyed.facts, any("{kv_folder}" in text for text in survey.recipe.templates)
    if not (is_used and size and isinstance(size, int | float) and (disk := facts.disks.get("cache"))):
        return
    beside = (job for disks, here in by_filesystem(facts, work) if disk in disks for job in here)
    room = disk.free_bytes + facts.kv_folder_bytes - sum(job.size for job in beside) - KEPT_FREE_BYTES
    if size * 2**30 > room:
        yield Finding(
            id="disk-cache",
            severity="warning",
            message=f"{describe(node, surveyed.host)}: the KV cache on disk may take {size:g} GiB, "
            f"but has room for only {gib(max(room, 0))}.",
            evidence=f"It leaves the last {gib(KEPT_FREE_BYTES)} free, and all nodes keep as much as the fullest can.",
            fix=f"make room for {survey.kv_folder(node)}, or lower `disk_cache`.",
        )


@job_rule("live-server")
def _live_server(survey: Survey, node: int, work: Sequence[Job]) -> Iterator[Finding]:
    surveyed, runs_code = survey.nodes[node], any(job.runs_code for job in work)
    fetches_much = any(isinstance(job, EngineJob) for job in work) or sum(job.size for job in work) > HEAVY_BYTES
    facts = surveyed.facts
    if (facts.has_ranks or facts.beside) and (runs_code or fetches_much):
        tight = (surveyed.is_spark or runs_code) and facts.available_bytes < TIGHT_BYTES
        yield Finding(
            id="live-server",
            severity="error" if tight or (runs_code and facts.has_ranks) else "warning",
            message=f"{describe(node, surveyed.host)}: a server is running, "
            "and heavy work beside it can take its last memory.",
            evidence=f"Still to do: {'; '.join(job.summary for job in work)}.",
            fix=f"run {_stop_commands(survey, node)} first.",
        )


def _stop_commands(survey: Survey, node: int) -> str:
    """Names what runs on this node, since a bare `down` stops every model."""
    surveyed = survey.nodes[node]
    names = [survey.deployment] * surveyed.facts.has_ranks + list(surveyed.facts.beside)
    return " and ".join(f"`sparkgap down --name {name}`" for name in names) if survey.neighbours else "`sparkgap down`"


@image_rule("image-label")
def wrong_labels(recipe: Recipe, labels: Mapping[str, str]) -> list[Finding]:
    return [
        Finding(
            id="image-label",
            severity="error",
            message=f"{recipe.docker_image} is not the build that this recipe was written for.",
            evidence=f"Its label {name} is {labels.get(name, 'absent')}, not {wanted}.",
            fix="remove that image and try again, or choose it on purpose with the `image` setting.",
        )
        for name, wanted in recipe.image_labels.items()
        if labels.get(name) != wanted
    ]
