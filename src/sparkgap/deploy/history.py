"""Turns earlier launches into new ones, for `restart`, `rollback` and `tune`."""

from dataclasses import replace

from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec, new_request
from sparkgap.core.errors import SparkgapError
from sparkgap.core.ui import Ui
from sparkgap.node import runs
from sparkgap.plan.launch import Plan
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.state import key_floor
from sparkgap.state.deployment import Deployment


def last_request(deployment: Deployment, recipe: str | None, assignments: list[str] | None) -> Request:
    """Returns what was asked for last, with these changes. Naming another recipe starts afresh."""
    last = deployment.last_plan()
    if last and (recipe is None or last.request.recipe == (loading.model_named(recipe) or loading.load(recipe).source)):
        return last.request.amended(assignments or [])
    return new_request(recipe, assignments)


def orphaned_plan(deployment: Deployment) -> Plan | None:
    """Returns the plan that was serving when its supervisor died, if the head's rank still runs."""
    state = deployment.state()
    is_orphaned = state.phase == "ready" and not state.supervisor_pid and runs.active(deployment.owner)
    return deployment.launch(state.launch).plan() if is_orphaned else None


def spec_of(plan: Plan) -> LaunchSpec:
    """Returns the launch as it was, whatever has become of its recipe file and the saved settings."""
    recipe_file = RecipeFile.remembered(plan.name, plan.recipe, plan.mods)
    return LaunchSpec(plan.request, recipe_file, plan.settings, saved=plan.saved)


def keeping_key(spec: LaunchSpec, deployment: Deployment, ui: Ui) -> LaunchSpec:
    """Returns a stored launch with an `api_key` no weaker than the gateway's last, which another may have set since."""
    kept = with_key_floor(spec, deployment)
    if (floor := kept.common.api_key) != (own := spec.common.api_key):
        ui.note(f"The gateway keeps api_key={floor}, as it last had. To change that, restart with --set api_key={own}.")
    return kept


def with_key_floor(spec: LaunchSpec, deployment: Deployment) -> LaunchSpec:
    floor, strength = key_floor.read(deployment.home), key_floor.WEAKEST_FIRST.index
    if strength(spec.common.api_key) >= strength(floor):
        return spec
    request = spec.request.without(["api_key"] if "api_key" in spec.request.overrides else [])
    return replace(spec, request=request, settings=spec.settings | {"api_key": floor})


def rollback_spec(deployment: Deployment) -> LaunchSpec:
    """Returns the last launch that worked, other than the one that runs or has just failed."""
    if (order := deployment.order()) and deployment.has_mark(order.id, "rollback"):
        return spec_of(order.plan)  # A rollback that was cut off is repeated, and not undone.
    last = deployment.last_plan()
    leaving = last.identity if last and deployment.state().phase != "stopped" else None
    if plan := next((each for each in deployment.plans_that_worked() if each.identity != leaving), None):
        return spec_of(plan)
    raise SparkgapError("No earlier launch has worked, so there is none to return to.", fix="use `sparkgap restart`.")
