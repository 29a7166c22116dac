"""What keeps other rules from running: a bad recipe, a node out of reach, no plan, or an engine not yet fetched."""

from collections.abc import Iterator

from sparkgap.checks.rules.registry import RuleSet, declare
from sparkgap.core.errors import HubUnreachable
from sparkgap.core.finding import Finding
from sparkgap.engines import ENGINES
from sparkgap.plan.survey import Survey
from sparkgap.recipes.recipe import Recipe

RECIPE_INVALID = declare("recipe-invalid", waiver_helps=False)
TOO_FEW_NODES = declare("too-few-nodes", waiver_helps=False)
NODE_UNREACHABLE = declare("node-unreachable", waiver_helps=False)
MODEL_UNAVAILABLE = declare("model-unavailable", waiver_helps=False)
NO_PLAN = declare("no-plan", waiver_helps=False)
REHEARSAL_FAILED = declare("rehearsal-failed", waiver_helps=False)
ENGRAM_RELEASE = declare("engram-release")  # from the builder of recipes

listing_rule = RuleSet[[Survey]]()  # Only `check` runs these; `up` has stopped by then.


@listing_rule("model-not-listed")
def _hub_refusals(survey: Survey) -> Iterator[Finding]:
    """Only a warning, since a proxy that refuses looks like a hub that does."""
    fix = "correct its name or revision; if it is private or gated, run `hf auth login`."
    for _, error in sorted(survey.unlisted.items()):
        if not isinstance(error, HubUnreachable):
            yield Finding(id="model-not-listed", severity="warning", message=error.cause, fix=fix)


def files_not_listed(survey: Survey) -> Iterator[str]:
    """The lines under "Not checked" for the repositories that the hub did not list."""
    for model, error in sorted(survey.unlisted.items()):
        reason = "the hub cannot be reached." if isinstance(error, HubUnreachable) else error.cause
        yield f"the files of {model}: {reason}"


def engine_not_probed(recipe: Recipe) -> list[str]:
    """The line under "Not checked" for an image or an environment that is not on the head."""
    if not (recipe.docker_image or (recipe.requirements and ENGINES[recipe.engine].package)):
        return []
    what = f"the image {recipe.docker_image}" if recipe.docker_image else "the engine's environment"
    return [f"{what}: `up` probes it once it is on the head, before the model."]
