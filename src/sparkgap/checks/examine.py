"""Runs every rule, and sums up what they found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sparkgap.checks import preflight
from sparkgap.checks.finding import Finding
from sparkgap.cluster.node import Node
from sparkgap.plan import Plan, Survey


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    unchecked: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def require(self, note: Callable[[str], None]) -> None:
        for finding in self.findings:
            if finding.severity == "warning":
                note(f"Warning: {finding.as_error()}")
        preflight.require_none([finding.as_error() for finding in self.errors])


async def examine(survey: Survey, plan: Plan, nodes: Sequence[Node], *, dry: bool = False) -> Verdict:
    found = [
        Finding(id="host", severity="error", message=each.cause, fix=each.fix, evidence=each.detail)
        for each in preflight.problems(survey)
    ]
    return Verdict([*found, *survey.loaded.obstacles], survey.unchecked)


async def examine_engine(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> Verdict:
    return Verdict([])
