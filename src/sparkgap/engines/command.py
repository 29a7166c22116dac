"""Any OpenAI-compatible server: the recipe's `args` are its whole command line."""

from collections.abc import Iterator

from sparkgap.engines.base import Engine, RankContext, RecipeFault
from sparkgap.recipes.recipe import Recipe


class Command(Engine, name="command"):
    runs_any_program = True
    multi_node = True

    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        if not (recipe.entrypoint or recipe.args):
            yield "engine", "the command engine has nothing to run.", "put the server's command line in `args`."
        elif not any("{engine_port}" in text for text in (*recipe.args, *recipe.env.values())):
            yield "args", "the server is never told its port.", "pass it `{engine_host}` and `{engine_port}`."

    def arguments(self, recipe: Recipe, context: RankContext) -> list[str]:
        return context.args
