"""What sparkgap must know of an engine: how to run one rank of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.recipe import Recipe

ENGINE_HOST = "127.0.0.1"

# The recipe key at fault, the cause and the fix.
RecipeFault = tuple[str, str, str]


@dataclass(frozen=True)
class RankContext:
    """One rank's place in a launch, with the recipe's arguments and variables filled in for it."""

    rank: int
    model_folder: str
    served_name: str
    address: str
    interface: str
    head_address: str
    engine_port: int
    rendezvous_port: int
    args: list[str]
    env: dict[str, str] = field(default_factory=dict)
    gid_index: int | None = None


class Engine(Protocol):
    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        """Why this engine could never run the recipe."""

    def program(self, recipe: Recipe) -> str:
        """What must be on the node's PATH."""

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]: ...

    def env(self, context: RankContext) -> dict[str, str]:
        """The engine's own variables, overridden by the recipe's."""

    def model_id(self, context: RankContext) -> str:
        """The name that requests to the engine must carry; empty if only its `/v1/models` can tell."""


def need_model(recipe: Recipe) -> Iterator[RecipeFault]:
    if not recipe.model:
        yield "engine", f"the {recipe.engine} engine needs a model.", "set `model` to a hub id or an absolute folder."


def need_even_spread(recipe: Recipe) -> Iterator[RecipeFault]:
    if (ranks := recipe.tensor_ranks * recipe.pipeline_parallel_size) % recipe.nodes:
        cause = f"{ranks} ranks (tensor x pipeline) do not spread evenly over {recipe.nodes} nodes."
        yield "required_nodes", cause, "make `tensor_parallel_size` a multiple of `required_nodes`."


def flag_values(args: Sequence[str], *spellings: str) -> list[str]:
    """The values given to a flag, as `--a-b v`, `--a-b=v` or `--a_b v`."""
    values = []
    for index, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in spellings:
            values.append(value if equals else "".join(args[index + 1 : index + 2]))
    return values


def owned_flags(args: Sequence[str], owned: Mapping[tuple[str, ...], tuple[object, str]]) -> list[str]:
    """Flags that sparkgap sets, each with its value and what decides it. The recipe may repeat one, not change it."""
    added = []
    for spellings, (value, decided_by) in owned.items():
        given = flag_values(args, *spellings)
        if other := set(given) - {str(value)}:
            raise SparkgapError(
                f"The recipe's args give {spellings[0]} {other.pop()}, but this launch needs {value}.",
                fix=f"remove that flag and use {decided_by}.",
            )
        if not given:
            added += [spellings[0], str(value)]
    return added


def private_address(context: RankContext) -> dict[tuple[str, ...], tuple[object, str]]:
    return {("--host",): (ENGINE_HOST, "the `host` setting"), ("--port",): (context.engine_port, "the `port` setting")}
