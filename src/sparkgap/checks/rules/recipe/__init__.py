"""The rules that need only the recipe, the checkpoint's headers and the survey. They ask no machine anything."""

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.rules.recipe import basics, checkpoint, drafts, plugin  # noqa: F401 - they register their rules
from sparkgap.checks.rules.recipe.common import recipe_rule
from sparkgap.core.finding import Finding


def findings(ctx: RecipeContext) -> list[Finding]:
    return list(recipe_rule.run(ctx.recipe.engine, ctx))
