"""Adds to the finding that a disk lacks room what could be freed on it."""

from collections import Counter
from dataclasses import replace

from sparkgap.checks.report import CheckReport
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.core.value import size_text
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.disk import needs
from sparkgap.deploy.disk.launches import Launch, read_known
from sparkgap.deploy.disk.prune import IN_USE
from sparkgap.deploy.disk.usage import read_usage
from sparkgap.deploy.disk.verdicts import Item
from sparkgap.plan.jobs import by_filesystem


async def with_what_could_go(found: Assessment) -> CheckReport:
    try:
        known = await read_known()
        # What this launch would only have to fetch again is no gain.
        known.launches.append(
            Launch(found.plan.name, "", "running", frozenset(needs.of_launch(found.survey, found.plan)))
        )
        items = (await read_usage(known, found.nodes)).items()
    except SparkgapError:
        return found.report

    in_use = {launch.recipe for launch in known.launches if launch.why in IN_USE}

    def amended(finding: Finding) -> Finding:
        for node, surveyed in zip(found.nodes, found.survey.nodes, strict=True):
            for disks, _ in by_filesystem(surveyed.facts, [job for job in found.jobs if job.node == node.rank]):
                if finding.message.startswith(f"{node.name}:") and f" {disks[0].folder}" in finding.fix:
                    lines = _ways([item for item in items if item.host == node.host], disks[0].device, in_use)
                    return finding.model_copy(update={"evidence": "\n".join([finding.evidence, *lines])})
        return finding

    return replace(
        found.report, findings=[amended(it) if it.id == "disk-space" else it for it in found.report.findings]
    )


def _ways(items: list[Item], device: int, in_use: set[str]) -> list[str]:
    sizes: Counter[str] = Counter()
    for item in items:
        size = sum(thing.size for thing in item.things if thing.device == device and not thing.held)
        if item.can_go:
            sizes["`sparkgap disk prune`"] += size
        elif len(item.needed_by) == 1 and item.needed_by[0][1] not in IN_USE and item.needed_by[0][0] not in in_use:
            sizes[f"`sparkgap disk remove {item.needed_by[0][0]}`"] += size
    lines = [f"{command} would free {size_text(size)} there." for command, size in (+sizes).most_common(4)]
    return lines or ["sparkgap has nothing to remove there; `sparkgap disk` shows what it keeps."]
