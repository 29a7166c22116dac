"""Runs every rule, and sums up what they found."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkgap.checkpoint.contents import Contents
from sparkgap.checkpoint.reading import read_contents
from sparkgap.checks.context import Case
from sparkgap.checks.memory_plan import MemoryPlan, make_memory_plan
from sparkgap.checks.rules import drafts as draft_rules
from sparkgap.checks.rules import fabric, host, preparation
from sparkgap.checks.rules import memory as memory_rules
from sparkgap.checks.rules import model as model_rules
from sparkgap.checks.rules import plugin as plugin_rules
from sparkgap.checks.rules import recipe as recipe_rules
from sparkgap.cluster.node import Node
from sparkgap.core.errors import Gated, NodeError, SparkgapError
from sparkgap.core.finding import Finding, Severity
from sparkgap.core.tasks import together
from sparkgap.plan.jobs import Job, jobs
from sparkgap.plan.launch import Plan
from sparkgap.plan.survey import Survey

RULES = [*recipe_rules.RULES, *model_rules.RULES, *draft_rules.RULES, *plugin_rules.RULES]
GRAVEST_FIRST = ("error", "warning", "info")
# No waiver helps with these, or a setting does it better.
PLAIN_FACTS = ("cannot-listen", "docker-access", "engine-missing", "memory-available", "model-gated")


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    waived: list[Finding] = field(default_factory=list)
    memory: MemoryPlan | None = None
    work: list[Job] = field(default_factory=list)  # the jobs that were judged, which are those to do

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def __add__(self, other: "Verdict") -> "Verdict":
        findings = sorted(self.findings + other.findings, key=lambda each: GRAVEST_FIRST.index(each.severity))
        unchecked, waived = self.unchecked + other.unchecked, self.waived + other.waived
        return Verdict(findings, unchecked, waived, self.memory or other.memory, self.work or other.work)

    def regraded(self, severities: Mapping[str, Severity]) -> "Verdict":
        changed = [
            each.model_copy(update={"severity": severities.get(each.id, each.severity)}) for each in self.findings
        ]
        return replace(self, findings=changed)

    def require(self, note: Callable[[str], None]) -> None:
        """Tell of the warnings, and raise the errors as one."""
        for finding in self.findings:
            if finding.severity == "warning":
                note(f"Warning: {_with_id(finding)}")
        if errors := [_with_id(finding) for finding in self.errors]:
            raise errors[0] if len(errors) == 1 else SparkgapError("\n".join(map(str, errors)))


def _with_id(finding: Finding) -> SparkgapError:
    waivable = finding.severity == "error" and finding.id not in PLAIN_FACTS and "waive" not in finding.fix
    named = f"Finding: {finding.id}" + f". If it is wrong here, add --set waive={finding.id}" * waivable
    return SparkgapError(finding.message, detail=f"{finding.evidence}\n{named}".lstrip(), fix=finding.fix)


def judge(survey: Survey, findings: Iterable[Finding], unchecked: Iterable[str] = ()) -> Verdict:
    """Set aside what the `waive` setting names."""
    ids = survey.extras.waived
    found = list(dict.fromkeys(findings))
    standing, waived = [each for each in found if each.id not in ids], [each for each in found if each.id in ids]
    return Verdict() + Verdict(standing, list(unchecked), waived)


async def examine(
    survey: Survey, plan: Plan, nodes: Sequence[Node], *, dry: bool = False, site_packages: Path | None = None
) -> Verdict:
    """Before anything is fetched. A dry run uses what is on the head already, and keeps nothing."""

    async def of_hosts() -> Verdict:
        work = jobs(survey, plan)
        found = [*fabric.findings(survey, plan), *preparation.findings(survey, plan, work)]
        return judge(survey, [*await host.findings(survey, plan, nodes), *found]) + Verdict(work=work)

    async def of_model() -> Verdict:
        contents, verdict = await _contents(survey, dry)
        case = Case(survey, plan, contents)
        verdict += examine_case(case)
        if site_packages or (nodes and survey.sites[0].facts.engine_present):
            return verdict + await _probe(case, nodes, site_packages=site_packages, cached_only=dry)
        if not (case.recipe.docker_image or (case.recipe.requirements and case.splits_weights)):
            return verdict
        what = f"the image {case.recipe.docker_image}" if case.recipe.docker_image else "the engine's environment"
        return verdict + Verdict(unchecked=[f"{what}: `up` probes it once it is on the head, before the model."])

    at_first = judge(survey, survey.loaded.obstacles, map(str, survey.unlisted))
    return sum(await together([of_hosts(), of_model()]), at_first)


def examine_case(case: Case) -> Verdict:
    """The rules that ask no machine anything."""
    findings = [finding for rule in RULES for finding in rule(case)]
    if not case.contents.complete:
        return judge(case.survey, findings)
    memory = make_memory_plan(case)
    return judge(case.survey, findings + memory_rules.findings(case, memory)) + Verdict(memory=memory)


async def examine_engine(survey: Survey, plan: Plan, nodes: Sequence[Node]) -> Verdict:
    """Once the head has the image or the environment, before the model is downloaded."""
    if survey.sites[0].facts.engine_present:
        return Verdict()  # `examine` has probed it.
    contents, _ = await _contents(survey, dry=True)
    return await _probe(Case(survey, plan, contents), nodes)


async def _probe(
    case: Case, nodes: Sequence[Node], *, site_packages: Path | None = None, cached_only: bool = False
) -> Verdict:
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
        return Verdict(unchecked=[f"the engine's own code: {error.cause}"])
    return judge(case.survey, found, unchecked)


async def _contents(survey: Survey, dry: bool) -> tuple[Contents, Verdict]:
    if not (checkpoint := survey.checkpoint) or not checkpoint.files:
        return Contents(), Verdict()
    try:
        contents = await read_contents(checkpoint, dry=dry)
    except Gated as error:
        return Contents(), judge(survey, [Finding.of("model-gated", error)])
    except SparkgapError as error:
        return Contents(), Verdict(unchecked=[f"the headers of {checkpoint.model}: {error.cause}"])
    reason = "a file cannot be read." if contents.faults else "the model has no safetensors at the top of its folder."
    return contents, Verdict(unchecked=[] if contents.complete else [f"the memory plan: {reason}"])
