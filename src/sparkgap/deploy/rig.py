"""The running deployment, as the rig that `tune` relaunches."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sparkgap.config.spec import LaunchSpec
from sparkgap.core.progress import Progress
from sparkgap.deploy import control
from sparkgap.deploy.target import find_target
from sparkgap.measure.bench.run import bench
from sparkgap.measure.results import BenchRun, VerifyRun, Workload
from sparkgap.measure.tune import Settings
from sparkgap.measure.verify.catalog import Check
from sparkgap.measure.verify.run import verify
from sparkgap.plan.launch import Plan
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.words import render


@dataclass(frozen=True)
class DeploymentRig:
    """Relaunches `plan` with other settings, whatever has become of its recipe file meanwhile."""

    plan: Plan
    workload: Workload
    checks: Sequence[Check]
    steps: Progress

    def launch(self, settings: Settings) -> None:
        plan, declared = self.plan, self.plan.recipe.all_settings()
        changed = {name: text for name, text in settings.items() if text != render(plan.settings[name])}
        request = plan.request.model_copy(update={"given": plan.request.given | changed})
        values = plan.settings | {name: declared[name].parse(text) for name, text in changed.items()}
        spec = LaunchSpec(request, RecipeFile.remembered(plan.name, plan.recipe), values)
        asyncio.run(control.up(spec, self.steps, lambda running, new: running.identity != new.identity))

    def bench(self) -> BenchRun:
        with self.steps.step("Measure") as step:
            return asyncio.run(bench(find_target(None), self.workload, step.say))

    def verify(self) -> VerifyRun:
        with self.steps.step("Verify") as step:
            return asyncio.run(verify(find_target(None), self.checks, step.say, quick=True))
