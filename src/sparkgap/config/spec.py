"""What is to be launched, before any machine has been asked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from sparkgap.cluster.node import HEAD
from sparkgap.config import loading
from sparkgap.config.request import Request
from sparkgap.config.settings import resolve_settings
from sparkgap.config.swaps import swapped
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.common import CommonSettings
from sparkgap.recipes.recipe import Recipe
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Scalar


@dataclass(frozen=True)
class LaunchSpec:
    """A request, with its recipe read and the value of every setting decided."""

    request: Request
    recipe_file: RecipeFile
    settings: dict[str, Scalar]

    @staticmethod
    def of(request: Request, recipe_file: RecipeFile | None = None) -> "LaunchSpec":
        """Reads the recipe that the request names, unless one is given."""
        recipe_file = recipe_file or loading.load(request.recipe)
        settings = {name: resolved.value for name, resolved in resolve_settings(recipe_file, request).items()}
        recipe_file = replace(recipe_file, recipe=swapped(recipe_file.recipe, recipe_file.recipe.common(settings)))
        return LaunchSpec(request.model_copy(update={"recipe": recipe_file.source}), recipe_file, settings)

    def with_recipe_keys(self, **keys: object) -> Self:
        return replace(self, recipe_file=replace(self.recipe_file, recipe=self.recipe.model_copy(update=keys)))

    @property
    def name(self) -> str:
        return self.recipe_file.name

    @property
    def recipe(self) -> Recipe:
        return self.recipe_file.recipe

    @cached_property
    def common(self) -> CommonSettings:
        return self.recipe.common(self.settings)

    @property
    def hosts(self) -> list[str]:
        """In rank order. Raises if the cluster has too few."""
        workers, needed = self.common.worker_list, self.recipe.nodes
        if len(workers) < needed - 1:
            raise SparkgapError(
                f"{self.name} needs {needed} nodes, and the cluster has {len(workers) + 1}.",
                fix="name the workers with `sparkgap init WORKER...`, or with --set workers=A,B.",
            )
        return [HEAD, *workers[: needed - 1]]
