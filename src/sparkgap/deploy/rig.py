"""The running deployment, as the rig that `tune` relaunches."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkgap.core.ui import Ui
from sparkgap.deploy.history import spec_of
from sparkgap.deploy.target import find_target
from sparkgap.deploy.up import up
from sparkgap.measure.bench.run import bench
from sparkgap.measure.results import BenchRun, VerifyRun, Workload
from sparkgap.measure.tune import Settings
from sparkgap.measure.verify.catalog import Check
from sparkgap.measure.verify.run import verify
from sparkgap.plan.launch import Plan
from sparkgap.recipes.words import render
from sparkgap.state.deployment import Deployment


@dataclass(frozen=True)
class DeploymentRig:
    """Relaunches `plan` with other settings, whatever has become of its recipe file meanwhile."""

    deployment: Deployment
    plan: Plan
    workload: Workload
    checks: Sequence[Check]
    ui: Ui  # It must agree to replacing the server.

    def launch(self, settings: Settings) -> None:
        plan, declared = self.plan, self.plan.recipe.all_settings
        changed = {name: text for name, text in settings.items() if text != render(plan.settings[name])}
        request = plan.request.model_copy(update={"given": plan.request.given | changed})
        values = plan.settings | {name: declared[name].parse(text) for name, text in changed.items()}
        asyncio.run(up(replace(spec_of(plan), request=request, settings=values), self.deployment, self.ui))

    def bench(self) -> BenchRun:
        with self.ui.step("Measure") as step:
            return asyncio.run(bench(find_target(self.deployment), self.workload, step.say))

    def verify(self) -> VerifyRun:
        with self.ui.step("Verify") as step:
            return asyncio.run(verify(find_target(self.deployment), self.checks, step.say, quick=True))
