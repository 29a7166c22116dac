"""`transformers serve`: slow, but it runs on any machine that runs PyTorch."""

from collections.abc import Iterator

from sparkgap.engines.base import RankContext, RecipeFault, need_model, owned_flags, private_address
from sparkgap.recipes.recipe import Recipe

ENTRYPOINT = ["transformers", "serve"]


class Transformers:
    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        yield from need_model(recipe)
        if recipe.nodes > 1:
            yield "required_nodes", "the transformers engine runs on one node.", 'use engine = "vllm" for more.'

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or ENTRYPOINT)[0]

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]:
        address = owned_flags(context.args, private_address(context))
        return [*(recipe.entrypoint or ENTRYPOINT), context.model_folder, *address, *context.args]

    def env(self, context: RankContext) -> dict[str, str]:
        return {"HF_HUB_DISABLE_UPDATE_CHECK": "1"} | context.env

    def model_id(self, context: RankContext) -> str:
        return context.model_folder  # Its `/v1/models` lists the whole cache.
