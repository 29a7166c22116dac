"""Turns a request into a LaunchSpec, whether it names a recipe or only a model."""

from sparkgap.cli import options
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.spec import LaunchSpec
from sparkgap.recipes.recipe_file import RecipeFile


def read_recipe(request: Request, sparks: int | None = None, *, dry: bool = False) -> RecipeFile:
    """Loads the recipe, or builds one. With `dry` it stores nothing."""
    if not loading.model_named(request.recipe):
        return loading.load(request.recipe)
    from sparkgap.deploy.builder.build import recipe_for  # slow to import

    return options.run(recipe_for(request, sparks, "dry run" if dry else "launch"))


def decide(request: Request, sparks: int | None = None, *, dry: bool = False) -> LaunchSpec:
    return LaunchSpec.of(request, read_recipe(request, sparks, dry=dry))


def why_built(recipe_file: RecipeFile) -> str:
    """Empty unless the recipe was built."""
    return "\n  ".join([f"A recipe for {recipe_file.name}:", *recipe_file.reasons]) if recipe_file.reasons else ""
