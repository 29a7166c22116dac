"""Runs the search of `measure/tune.py` on the deployment, and saves the settings that won."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkgap.config.saving import save
from sparkgap.config.settings import config_path
from sparkgap.core.errors import SparkgapError, UsageError
from sparkgap.core.text import suggest
from sparkgap.core.ui import Ui
from sparkgap.deploy.history import spec_of
from sparkgap.deploy.target import find_target
from sparkgap.deploy.tune_subject import subject_digest
from sparkgap.deploy.up import up
from sparkgap.measure.bench.run import bench
from sparkgap.measure.results import BenchRun, VerifyRun, Workload
from sparkgap.measure.sole_search import sole_search
from sparkgap.measure.tune import Search, Settings, Tuning, open_journal, set_aside_path
from sparkgap.measure.verify.catalog import Check
from sparkgap.measure.verify.run import verify
from sparkgap.plan.launch import Plan
from sparkgap.recipes.setting import Scalar, Setting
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


def candidates(plan: Plan, wanted: list[str]) -> dict[str, list[str]]:
    """Returns the values to try for each setting. `wanted` holds NAME or NAME=A,B; if empty, the recipe decides."""
    declared, allowed = plan.recipe.all_settings, plan.recipe.measurable_settings
    tunable = [name for name, setting in declared.items() if setting.tune]
    if not (tunable or (wanted and allowed)):
        fix = "give one `tune = [...]` in the recipe" + (", or say --try NAME=A,B." if allowed else ".")
        raise SparkgapError(f"{plan.name} marks no setting as tunable.", fix=fix)
    space: dict[str, list[str]] = {}
    for name, equals, given in (text.partition("=") for text in wanted or tunable):
        if name not in allowed:
            rule = f"only its own numbers, switches and choices are, so use one of: {', '.join(sorted(allowed))}."
            fix = rule if name in declared else suggest(name, allowed)
            raise UsageError(f"--try: `{name}` is not tunable in {plan.name}.", fix=fix)
        setting = declared[name]
        if not (equals or setting.tune):
            examples = setting.choices or ([True, False] if setting.kind == "bool" else ["A", "B"])
            fix = f"give some: --try {name}={','.join(map(render, examples))}."
            raise UsageError(f"--try: {plan.name} lists no values for `{name}`.", fix=fix)
        values = given.split(",") if equals else setting.tune
        space.setdefault(name, []).extend(_candidate(name, setting, value) for value in values)
    return space


def _candidate(name: str, setting: Setting, value: Scalar) -> str:
    try:
        return render(setting.parse(value))
    except ValueError as error:
        raise UsageError(f"--try: `{name}` cannot be {render(value) or 'empty'}.", fix=f"{error}.") from None


def search(rig: DeploymentRig, space: dict[str, list[str]], budget_s: float, fresh: bool) -> Tuning:
    """Runs the search and saves what won. Unless `fresh`, it resumes an unfinished search that was the same."""
    plan, deployment, path = rig.plan, rig.deployment, rig.deployment.folder / "tune.json"
    with sole_search(path):
        baseline = {name: render(plan.settings[name]) for name in space}
        subject = subject_digest(plan.recipe, plan.revision, plan.settings, space, rig.workload, rig.checks)
        if fresh:
            path.unlink(missing_ok=True)
            set_aside_path(path, subject).unlink(missing_ok=True)
        journal = open_journal(path, subject, baseline, rig.ui.note)
        running, earlier = Search(rig, journal, path, rig.ui.note), deployment.plans_that_worked()
        try:
            return running.run(space, budget_s)
        finally:
            # `rollback` must lead to a launch from before the search, never to a rejected candidate.
            for newest in deployment.plans_that_worked()[:1]:
                deployment.remember_working(newest, earlier)
            if won := {name: text for name, text in running.best.items() if text != journal.baseline[name]}:
                save({name: plan.recipe.all_settings[name].parse(text) for name, text in won.items()}, plan.name)
                rig.ui.note(f"Saved {', '.join(won)} for {plan.name} in {config_path()}")
