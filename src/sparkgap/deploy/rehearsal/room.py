"""Whether the nodes have memory for a rehearsal, beside whatever they serve."""

from sparkgap.checks.memory_plan import GIB
from sparkgap.checks.rules.preparation import TIGHT_BYTES
from sparkgap.cluster.node import describe
from sparkgap.core.value import gib
from sparkgap.deploy.assess import Assessment
from sparkgap.deploy.rehearsal.small import SmallModel


def shortage(found: Assessment, small: SmallModel | None) -> str:
    """Returns why there is no room, or nothing."""
    memory, survey = found.report.memory, found.survey
    floor = max(plan.common.memguard_gib for plan in (found.plan, *(each.plan for each in survey.neighbours)))
    for rank, node in enumerate(survey.nodes):
        facts, name = node.facts, describe(rank, node.host)
        serves = bool(facts.has_ranks or facts.beside)
        if serves and facts.gpus and not node.is_spark:
            return f"{name}: a server is running, and how much of the GPU's own memory it leaves is not known."
        # Where the GPU has memory of its own, the plan is of that.
        is_planned = small and memory and memory.available_bytes is not None
        needed = small.node_bytes(memory) if small and memory and is_planned else 0
        needed = max(needed, TIGHT_BYTES if serves and (node.is_spark or (small and not is_planned)) else 0)
        needed += int(floor * GIB)
        if facts.available_bytes < needed:
            held = " A server is running there; `sparkgap down` stops it." if serves else ""
            return (
                f"{name}: it needs about {gib(needed)} of memory, and {gib(facts.available_bytes)} is available.{held}"
            )
    return ""
