"""`transformers serve`: slow, but it runs on any machine that runs PyTorch."""

from collections.abc import Iterator

from sparkgap.engines.base import Objection, Seat, need_model, owned_flags, private_address
from sparkgap.recipes.recipe import Recipe

ENTRYPOINT = ["transformers", "serve"]


class Transformers:
    def objections(self, recipe: Recipe) -> Iterator[Objection]:
        yield from need_model(recipe)
        if recipe.nodes > 1:
            yield "required_nodes", "the transformers engine runs on one node.", 'use engine = "vllm" for more.'

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or ENTRYPOINT)[0]

    def argv(self, recipe: Recipe, seat: Seat) -> list[str]:
        address = owned_flags(seat.args, private_address(seat))
        return [*(recipe.entrypoint or ENTRYPOINT), seat.model_folder, *address, *seat.args]

    def env(self, seat: Seat) -> dict[str, str]:
        return {"HF_HUB_DISABLE_UPDATE_CHECK": "1"} | seat.env

    def model_id(self, seat: Seat) -> str:
        return seat.model_folder  # Its `/v1/models` lists the whole cache.
