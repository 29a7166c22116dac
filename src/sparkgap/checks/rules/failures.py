"""Findings for what fails before the other rules can run: reading the recipe, reaching the nodes or planning."""

from collections.abc import Iterator

from sparkgap.checks.rules.registry import RuleSet, declare
from sparkgap.core.finding import Finding
from sparkgap.plan.survey import Survey

RECIPE_INVALID = declare("recipe-invalid", waiver_helps=False)
TOO_FEW_NODES = declare("too-few-nodes", waiver_helps=False)
NODE_UNREACHABLE = declare("node-unreachable", waiver_helps=False)
MODEL_UNAVAILABLE = declare("model-unavailable", waiver_helps=False)
NO_PLAN = declare("no-plan", waiver_helps=False)

listing_rule = RuleSet[[Survey]]()  # Only `check` runs these; `up` has stopped by then.


@listing_rule("model-not-listed")
def _hub_refusals(survey: Survey) -> Iterator[Finding]:
    """Only a warning, since a proxy that refuses looks like a hub that does."""
    fix = "correct its name or revision; if it is private or gated, run `hf auth login`."
    for source in survey.unlisted:
        if source.refusal:
            yield Finding(id="model-not-listed", severity="warning", message=source.refusal, fix=fix)
