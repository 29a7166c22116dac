"""What the rules of this package share."""

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.rules.registry import RuleSet
from sparkgap.core.finding import Severity

recipe_rule = RuleSet[[RecipeContext]]()


def refusal_severity(ctx: RecipeContext) -> Severity:
    """For what most engines refuse: an error, unless this engine may accept it."""
    return "error" if ctx.engine.refuses_bad_values else "warning"


def plugin_engram(ctx: RecipeContext) -> str:
    """The folder in which the plugin is told to look for Engram's tables."""
    folder = ctx.options.table("--model-loader-extra-config").get("engram")
    return folder.strip() if ctx.uses_plugin and isinstance(folder, str) else ""
