"""Any OpenAI-compatible server: the recipe's `args` are its whole command line."""

from collections.abc import Iterator

from sparkgap.engines.base import Objection, Seat
from sparkgap.recipes.recipe import Recipe


class Command:
    def objections(self, recipe: Recipe) -> Iterator[Objection]:
        if not (recipe.entrypoint or recipe.args):
            yield "engine", "the command engine has nothing to run.", "put the server's command line in `args`."
        elif not any("{engine_port}" in text for text in (*recipe.args, *recipe.env.values())):
            yield "args", "the server is never told its port.", "pass it `{engine_host}` and `{engine_port}`."

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or recipe.args)[0]

    def argv(self, recipe: Recipe, seat: Seat) -> list[str]:
        return [*recipe.entrypoint, *seat.args]

    def env(self, seat: Seat) -> dict[str, str]:
        return seat.env

    def model_id(self, seat: Seat) -> str:
        return ""
