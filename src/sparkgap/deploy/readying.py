"""From a wish to nodes that could start it: survey, checks, the user's consent, preparation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sparkgap.checks.rules.preparation import LIVE_SERVER
from sparkgap.checks.run import check_engine_code, run_checks
from sparkgap.cluster.node import Node
from sparkgap.config.spec import LaunchSpec
from sparkgap.core.finding import Severity
from sparkgap.core.progress import Progress
from sparkgap.deploy.prepare.run import prepare
from sparkgap.deploy.survey import survey
from sparkgap.plan.jobs import Job
from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import make_plan
from sparkgap.plan.survey import Survey

# Raises if the user does not want these jobs done.
Consent = Callable[[Survey, Sequence[Job]], None]
# Nodes that could not start a launch just now can still get ready for one, though never beside a live server.
WHEN_ONLY_PREPARING: dict[str, Severity] = {"memory-available": "info", "cannot-listen": "info", LIVE_SERVER: "error"}


@dataclass(frozen=True)
class Checked:
    survey: Survey
    plan: Plan
    nodes: Sequence[Node]
    work: list[Job]

    async def prepare(self, progress: Progress, consent: Consent) -> list[Job]:
        consent(self.survey, self.work)
        if self.plan.revision and self.plan.revision != self.plan.recipe.model_revision:
            model = self.plan.recipe.model
            progress.note(f"The recipe does not pin {model}; this machine keeps to {self.plan.revision}.")

        async def check_engine() -> None:
            (await check_engine_code(self.survey, self.plan, self.nodes)).require(progress.note)

        await prepare(self.survey, self.plan, self.work, self.nodes, progress, check_engine)
        return self.work


async def check(spec: LaunchSpec, nodes: Sequence[Node], progress: Progress, *, to_start: bool) -> Checked:
    with progress.step("Check the machine" if len(nodes) == 1 else f"Check {len(nodes)} nodes"):
        found = await survey(spec, nodes, dry=False)
        plan = make_plan(found)
        report = await run_checks(found, plan, nodes)
        if not to_start:
            report = report.regraded(WHEN_ONLY_PREPARING)
        report.require(progress.note)
    return Checked(found, plan, nodes, report.work)
