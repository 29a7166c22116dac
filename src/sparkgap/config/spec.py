"""A LaunchSpec: a request with its recipe read and its settings decided."""

from dataclasses import dataclass, replace

from sparkgap.cluster.node import HEAD
from sparkgap.config import loading
from sparkgap.config import settings as config
from sparkgap.config.request import Request
from sparkgap.config.swaps import swapped
from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.recipe_file import RecipeFile
from sparkgap.recipes.setting import Common, Extras, Scalar


@dataclass(frozen=True)
class Wish:
    """A request with its recipe read and its settings decided."""

    request: Request
    loaded: RecipeFile
    settings: dict[str, Scalar]

    @classmethod
    def of(cls, request: Request, faults: list[SparkgapError] | None = None) -> "Wish":
        """With `faults`, those that leave the recipe fit to judge are put there and not raised."""
        loaded = loading.load(request.recipe, faults)
        settings = {name: chosen.value for name, chosen in config.choose(loaded, request).items()}
        loaded = replace(loaded, recipe=swapped(loaded.recipe, loaded.recipe.extras(settings)))
        return cls(request.model_copy(update={"recipe": loaded.source}), loaded, settings)

    @property
    def extras(self) -> Extras:
        return self.loaded.recipe.extras(self.settings)

    @property
    def hosts(self) -> list[str]:
        workers, needed = Common.of(self.settings).worker_list, self.loaded.recipe.nodes
        if len(workers) < needed - 1:
            raise SparkgapError(
                f"{self.loaded.name} needs {needed} nodes, and the cluster has {len(workers) + 1}.",
                fix="name the workers with `sparkgap init WORKER...`, or with --set workers=A,B.",
            )
        return [HEAD, *workers[: needed - 1]]
