"""Tells a change that the gateway and the supervisor can make by themselves from one that needs a boot."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from sparkgap.plan.launch import Plan
from sparkgap.plan.planner import default_served_name, launch_identity
from sparkgap.plan.survey import Survey
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.setting import Scalar

GATEWAY_SETTINGS = {"host", "port", "api_key", "max_requests", "served_name", "keepalive_s", "hold_s", "drain_s"}
GATEWAY_SETTINGS |= {"start_timeout_s", "stall_s", "prefill_tok_s", "max_restarts"}


def can_keep_ranks(running: Plan, survey: Survey, plan: Plan) -> bool:
    """Whether the ranks of `running` can serve `plan`, which was made from `survey`."""
    free = _free_settings(plan.recipe, bool(plan.served_name))
    as_before = survey.settings | {name: running.settings[name] for name in free & running.settings.keys()}
    return running.identity in (plan.identity, launch_identity(replace(survey, settings=as_before)))


def needs_no_boot(recipe: Recipe, settings: Mapping[str, Scalar], changed: Iterable[str]) -> bool:
    """Foretells `can_keep_ranks` for a launch in which only these settings change, before any node is read."""
    return {*changed} <= _free_settings(
        recipe, bool(settings["served_name"] or default_served_name(recipe, recipe.args))
    )


def _free_settings(recipe: Recipe, has_served_name: bool) -> set[str]:
    free = GATEWAY_SETTINGS - recipe.own_settings.keys()
    # A recipe may pass a setting to its engine. Only the served name is then still free: the gateway translates it.
    free = {name for name in free if not any(f"{{{name}}}" in text for text in recipe.templates)}
    return free | {"served_name"} if has_served_name else free


def with_gateway_settings(running: Plan, plan: Plan) -> Plan:
    """Returns `plan` with the ranks that run, which keep their private ports and their own name for the model."""
    kept = {name: getattr(running, name) for name in ("ranks", "engine_model", "engine_port", "rendezvous_port")}
    return plan.model_copy(update=kept)
