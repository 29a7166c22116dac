"""Adds to the finding that a disk lacks room what could be freed on it."""

import shlex
from collections import Counter
from dataclasses import replace

from sparkgap.checks.report import CheckReport
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding
from sparkgap.core.value import size_text
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.disk import needs
from sparkgap.deploy.disk.launches import Launch, read_known
from sparkgap.deploy.disk.prune import IN_USE, Scope, choose
from sparkgap.deploy.disk.usage import Usage, read_usage
from sparkgap.deploy.disk.verdicts import Item
from sparkgap.plan.jobs import by_filesystem


async def with_what_could_go(found: Assessment) -> CheckReport:
    try:
        known = await read_known()
        # What this launch would only have to fetch again is no gain.
        known.launches.append(
            Launch(found.plan.name, "", "running", frozenset(needs.of_launch(found.survey, found.plan)))
        )
        going = _what_would_go(await read_usage(known, found.nodes))
    except SparkgapError:
        return found.report

    def amended(finding: Finding) -> Finding:
        for node, surveyed in zip(found.nodes, found.survey.nodes, strict=True):
            for disks, _ in by_filesystem(surveyed.facts, [job for job in found.jobs if job.node == node.rank]):
                if finding.message.startswith(f"{node.name}:") and f" {disks[0].folder}" in finding.fix:
                    lines = _ways(going, node.host, disks[0].device)
                    return finding.model_copy(update={"evidence": "\n".join([finding.evidence, *lines])})
        return finding

    return replace(
        found.report, findings=[amended(it) if it.id == "disk-space" else it for it in found.report.findings]
    )


def _what_would_go(usage: Usage) -> dict[str, list[Item]]:
    """By command, what it would choose to remove."""
    going = {"sparkgap disk prune": choose(usage, Scope(), set()).going}
    in_use = {launch.recipe for launch in usage.launches if launch.why in IN_USE}
    stopped = {each.source: each.recipe for each in usage.launches if each.why != "past" and each.recipe not in in_use}
    for source, recipe in stopped.items():
        is_ambiguous = any(each.recipe == recipe and each.source != source for each in usage.launches)
        name = source if is_ambiguous else recipe
        going[f"sparkgap disk remove {shlex.quote(name)}"] = choose(usage, Scope([name]), {source}).going
    return going


def _ways(going: dict[str, list[Item]], host: str, device: int) -> list[str]:
    sizes: Counter[str] = Counter()
    for command, items in going.items():
        things = [thing for item in items if item.host == host for thing in item.things]
        if size := sum(thing.size for thing in things if thing.device == device):
            sizes[command] = size
    lines = [f"`{command}` would free {size_text(size)} there." for command, size in sizes.most_common(4)]
    return lines or ["sparkgap has nothing to remove there; `sparkgap disk` shows what it keeps."]
