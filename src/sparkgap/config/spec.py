"""A LaunchSpec: a request with its recipe read and its settings decided."""

from dataclasses import dataclass, replace

from sparkgap.cluster.node import HEAD
from sparkgap.config import loading
from sparkgap.config import settings as config
from sparkgap.config.request import Request
from sparkgap.config.swaps import swapped
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Common, Extras, Scalar


@dataclass(frozen=True)
class LaunchSpec:
    """A request with its recipe read and its settings decided."""

    request: Request
    recipe_file: RecipeFile
    settings: dict[str, Scalar]

    @classmethod
    def of(cls, request: Request, faults: list[SparkgapError] | None = None) -> "LaunchSpec":
        """With `faults`, those that leave the recipe fit to judge are put there and not raised."""
        recipe_file = loading.load(request.recipe, faults)
        settings = {name: chosen.value for name, chosen in config.resolve_settings(recipe_file, request).items()}
        recipe_file = replace(recipe_file, recipe=swapped(recipe_file.recipe, recipe_file.recipe.extras(settings)))
        return cls(request.model_copy(update={"recipe": recipe_file.source}), recipe_file, settings)

    @property
    def recipe(self) -> Recipe:
        return self.recipe_file.recipe

    @property
    def extras(self) -> Extras:
        return self.recipe.extras(self.settings)

    @property
    def hosts(self) -> list[str]:
        workers, needed = Common.of(self.settings).worker_list, self.recipe.nodes
        if len(workers) < needed - 1:
            raise SparkgapError(
                f"{self.recipe_file.name} needs {needed} nodes, and the cluster has {len(workers) + 1}.",
                fix="name the workers with `sparkgap init WORKER...`, or with --set workers=A,B.",
            )
        return [HEAD, *workers[: needed - 1]]
