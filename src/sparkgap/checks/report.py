"""What the checks found, and how `up` stops on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from sparkgap.checks.memory_plan import MemoryPlan
from sparkgap.checks.rules.registry import SUGGESTS_WAIVER
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import SparkgapError
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.ui import Ui


@dataclass(frozen=True)
class CheckReport:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    waived: list[Finding] = field(default_factory=list)
    memory: MemoryPlan | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def __add__(self, other: "CheckReport") -> "CheckReport":
        findings = sorted(self.findings + other.findings, key=lambda each: get_args(Severity).index(each.severity))
        unchecked, waived = self.unchecked + other.unchecked, self.waived + other.waived
        return CheckReport(findings, unchecked, waived, self.memory or other.memory)

    def regraded(self, by_id: Mapping[str, Severity]) -> "CheckReport":
        changed = [each.model_copy(update={"severity": by_id.get(each.id, each.severity)}) for each in self.findings]
        return replace(self, findings=changed)

    def raise_errors(self, ui: Ui) -> None:
        """Shows the warnings, and raises the errors as one."""
        for finding in self.findings:
            if finding.severity == "warning":
                ui.note(f"Warning: {_with_id(finding)}")
        if errors := [_with_id(finding) for finding in self.errors]:
            raise errors[0] if len(errors) == 1 else SparkgapError("\n".join(map(str, errors)))


def _with_id(finding: Finding) -> SparkgapError:
    waivable = finding.severity == "error" and SUGGESTS_WAIVER.get(finding.id, True) and "waive" not in finding.fix
    named = f"Finding: {finding.id}" + f". If it is wrong here, add --set waive={finding.id}" * waivable
    return SparkgapError(finding.message, detail=f"{finding.evidence}\n{named}".lstrip(), fix=finding.fix)


def apply_waivers(spec: LaunchSpec, findings: Iterable[Finding], unchecked: Iterable[str] = ()) -> CheckReport:
    """A report of the findings, gravest first, with those that the `waive` setting names set aside."""
    ids = spec.common.waived
    found = list(dict.fromkeys(findings))
    standing, waived = [each for each in found if each.id not in ids], [each for each in found if each.id in ids]
    return CheckReport() + CheckReport(standing, list(unchecked), waived)
