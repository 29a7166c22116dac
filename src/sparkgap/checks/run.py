"""Runs every rule, and sums up what they found."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.reading import read_contents
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import MemoryPlan, make_memory_plan
from sparkgap.checks.rules import drafts as draft_rules
from sparkgap.checks.rules import fabric, host, preparation
from sparkgap.checks.rules import memory as memory_rules
from sparkgap.checks.rules import model as model_rules
from sparkgap.checks.rules import plugin as plugin_rules
from sparkgap.checks.rules import recipe as recipe_rules
from sparkgap.cluster.node import Node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.errors import Gated, NodeError, SparkgapError
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.tasks import gather_or_cancel
from sparkgap.core.ui import Ui
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey

RULES = [*recipe_rules.RULES, *model_rules.RULES, *draft_rules.RULES, *plugin_rules.RULES]
GRAVEST_FIRST = ("error", "warning", "info")
# No waiver helps with these, or a setting does it better.
PLAIN_FACTS = ("cannot-listen", "docker-access", "engine-missing", "memory-available", "model-gated")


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
        findings = sorted(self.findings + other.findings, key=lambda each: GRAVEST_FIRST.index(each.severity))
        unchecked, waived = self.unchecked + other.unchecked, self.waived + other.waived
        return CheckReport(findings, unchecked, waived, self.memory or other.memory)

    def regraded(self, severities: Mapping[str, Severity]) -> "CheckReport":
        changed = [
            each.model_copy(update={"severity": severities.get(each.id, each.severity)}) for each in self.findings
        ]
        return replace(self, findings=changed)

    def raise_errors(self, ui: Ui) -> None:
        """Shows the warnings, and raises the errors as one."""
        for finding in self.findings:
            if finding.severity == "warning":
                ui.note(f"Warning: {_with_id(finding)}")
        if errors := [_with_id(finding) for finding in self.errors]:
            raise errors[0] if len(errors) == 1 else SparkgapError("\n".join(map(str, errors)))


def _with_id(finding: Finding) -> SparkgapError:
    waivable = finding.severity == "error" and finding.id not in PLAIN_FACTS and "waive" not in finding.fix
    named = f"Finding: {finding.id}" + f". If it is wrong here, add --set waive={finding.id}" * waivable
    return SparkgapError(finding.message, detail=f"{finding.evidence}\n{named}".lstrip(), fix=finding.fix)


def apply_waivers(spec: LaunchSpec, findings: Iterable[Finding], unchecked: Iterable[str] = ()) -> CheckReport:
    """Set aside what the `waive` setting names."""
    ids = spec.common.waived
    found = list(dict.fromkeys(findings))
    standing, waived = [each for each in found if each.id not in ids], [each for each in found if each.id in ids]
    return CheckReport() + CheckReport(standing, list(unchecked), waived)


async def run_checks(
    survey: Survey,
    plan: Plan,
    jobs: list[Job],
    nodes: Sequence[Node],
    *,
    dry: bool = False,
    site_packages: Path | None = None,
) -> CheckReport:
    """Before anything is fetched. A dry run uses what is on the head already, and keeps nothing."""

    async def of_hosts() -> CheckReport:
        found = [*fabric.findings(survey, plan), *preparation.findings(survey, plan, jobs)]
        return apply_waivers(survey, [*await host.findings(survey, plan, nodes), *found])

    async def of_model() -> CheckReport:
        contents, report = await _contents(survey, dry)
        case = RecipeContext(survey, plan, contents)
        report += check_recipe(case)
        if site_packages or (nodes and survey.nodes[0].facts.engine_present):
            return report + await _probe(case, nodes, site_packages=site_packages, cached_only=dry)
        if not (case.recipe.docker_image or (case.recipe.requirements and case.splits_weights)):
            return report
        what = f"the image {case.recipe.docker_image}" if case.recipe.docker_image else "the engine's environment"
        return report + CheckReport(unchecked=[f"{what}: `up` probes it once it is on the head, before the model."])

    at_first = apply_waivers(survey, survey.recipe_file.unsupported, map(str, survey.unlisted))
    return sum(await gather_or_cancel([of_hosts(), of_model()]), at_first)


def check_recipe(case: RecipeContext) -> CheckReport:
    """The rules that ask no machine anything."""
    findings = [finding for rule in RULES for finding in rule(case)]
    if not case.contents.complete:
        return apply_waivers(case.survey, findings)
    memory = make_memory_plan(case)
    return apply_waivers(case.survey, findings + memory_rules.findings(case, memory)) + CheckReport(memory=memory)


async def check_engine_code(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> CheckReport:
    """Once the head has the image or the environment, before the model is downloaded."""
    if survey.nodes[0].facts.engine_present:
        return CheckReport()  # `examine` has probed it.
    contents, _ = await _contents(survey, dry=True)
    return await _probe(RecipeContext(survey, plan, contents), nodes)


async def _probe(
    case: RecipeContext, nodes: Sequence[Node], *, site_packages: Path | None = None, cached_only: bool = False
) -> CheckReport:
    from sparkgap.checks.rules import stack  # slow to import, and a run with --sparks has no use for it

    try:
        found, unchecked = await stack.findings(
            case.survey,
            case.plan,
            nodes,
            config=case.contents.config,
            parts=case.contents.parts,
            site_packages=site_packages,
            cached_only=cached_only,
        )
    except NodeError as error:  # A probe that fails says nothing against the launch.
        return CheckReport(unchecked=[f"the engine's own code: {error.cause}"])
    return apply_waivers(case.survey, found, unchecked)


async def _contents(survey: Survey, dry: bool) -> tuple[Contents, CheckReport]:
    if not (checkpoint := survey.model) or not checkpoint.files:
        return Contents(), CheckReport()
    try:
        contents = await read_contents(checkpoint, dry=dry)
    except Gated as error:
        return Contents(), apply_waivers(survey, [Finding.of("model-gated", error)])
    except SparkgapError as error:
        return Contents(), CheckReport(unchecked=[f"the headers of {checkpoint.model}: {error.cause}"])
    reason = "a file cannot be read." if contents.faults else "the model has no safetensors at the top of its folder."
    return contents, CheckReport(unchecked=[] if contents.complete else [f"the memory plan: {reason}"])
