"""What sparkgap must know of an engine: how to run one rank of it, and how it behaves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparkgap.core.errors import SparkgapError
from sparkgap.recipes.recipe import Recipe, Repair

ENGINES: dict[str, "Engine"] = {}
ENGINE_HOST = "127.0.0.1"
MOST_GRAPH_ROWS = 2**16  # far past any real batch; it keeps the list short whatever a setting says

RecipeFault = tuple[str, str, str]  # the recipe key at fault, the cause and the fix
OwnedFlags = dict[tuple[str, ...], tuple[object, str]]  # by a flag's spellings: its value, and what decides that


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
    env: dict[str, str]
    gid_index: int | None
    private: OwnedFlags  # the flag that keeps other accounts away from the engine, if this rank has one


class Engine:
    """The defaults suit a server on one node that starts as `ENTRYPOINT MODEL --host HOST --port PORT ARGS`."""

    name: str  # what a recipe's `engine` says
    entrypoint: list[str] = []  # unless the recipe has its own
    spellings: dict[str, str] = {}  # by quantity of options.py: flags, JSON fields as `--flag.field`, and variables
    key_flags: tuple[str, ...] = ()  # They take a secret, so a recipe may not give them.
    private_flag = private_file = ""  # the flag that takes a file of node/private.py, and that file's name
    package = ""  # the Python package whose source the stack probe reads
    runs_any_program = False  # so nothing is assumed of its flags, or of what its model's folder holds
    multi_node = False
    splits_weights = False  # among its ranks, with torch.distributed and as checkpoint/split.py describes
    splits_experts_evenly = False  # and refuses a number of ranks that does not divide them
    refuses_bad_values = False  # so a value out of range is an error, where otherwise it is a warning
    refuses_unknown_tensors = False  # in a DeepSeek checkpoint, for which it has no generic model code
    default_memory_fraction = 0.0  # of the GPU's memory, which it fills with weights and KV cache
    long_context_variable = ""  # allows a context longer than the model's
    repairs: tuple[Repair, ...] = ()  # for a recipe that has no such key
    # A rehearsal's flags, in place of the recipe's. One with no value is only left out.
    dummy_weights: dict[str, str] = {}  # With none, the engine cannot rehearse.
    small_share: dict[str, str] = {}  # of the GPU's memory
    small_pool: dict[str, str] = {}
    graphs_captured = ""  # a pattern for the line of its log that says so

    def __init_subclass__(cls, name: str) -> None:
        cls.name, ENGINES[name] = name, cls()

    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        """Why this engine could never run the recipe."""
        if not recipe.model:
            yield "engine", f"the {self.name} engine needs a model.", "set `model` to a hub id or an absolute folder."
        if recipe.nodes > 1 and not self.multi_node:
            yield "required_nodes", f"the {self.name} engine runs on one node.", 'use engine = "vllm" for more.'
        if self.splits_weights and (ranks := recipe.tensor_ranks * recipe.pipeline_parallel_size) % recipe.nodes:
            cause = f"{ranks} ranks (tensor x pipeline) do not spread evenly over {recipe.nodes} nodes."
            yield "required_nodes", cause, "make `tensor_parallel_size` a multiple of `required_nodes`."
        for flag in self.key_flags:
            if flag_values(recipe.args, flag):
                yield "args", f"{flag} would show a key to every user of the node.", "use the `api_key` setting."

    def repairs_for(self, recipe: Recipe) -> list[Repair]:
        return list(self.repairs if recipe.repairs is None else recipe.repairs)

    def program(self, recipe: Recipe) -> str:
        """What must be on the node's PATH."""
        return next(iter(recipe.entrypoint or self.entrypoint or recipe.args), "")

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]:
        return [*(recipe.entrypoint or self.entrypoint), *self.arguments(recipe, context)]

    def arguments(self, recipe: Recipe, context: RankContext) -> list[str]:
        """What follows the entrypoint."""
        return [context.model_folder, *owned_flags(context.args, private_address(context)), *context.args]

    def can_be_private(self, args: Sequence[str]) -> bool:
        return bool(self.private_flag)

    def env(self, context: RankContext) -> dict[str, str]:
        """The engine's own variables, overridden by the recipe's."""
        return context.env

    def model_id(self, context: RankContext) -> str:
        """The model's name in requests to the engine. If it is empty, the engine's `/v1/models` is asked."""
        return ""

    def graph_sizes(self, most: int) -> list[int]:
        """The CUDA graphs to capture, in rows, up to `most`. These are the ones that vLLM picks by itself."""
        most = min(most, MOST_GRAPH_ROWS)
        return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16)) if size <= most]


def flag_values(args: Sequence[str], *spellings: str) -> list[str]:
    """The values given to a flag, as `--a-b v`, `--a-b=v` or `--a_b v`."""
    values = []
    for index, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in spellings:
            values.append(value if equals else "".join(args[index + 1 : index + 2]))
    return values


def owned_flags(args: Sequence[str], owned: OwnedFlags) -> list[str]:
    """The flags to add to `args`. The recipe may repeat a flag that sparkgap owns, but not change it."""
    added = []
    for spellings, (value, decided_by) in owned.items():
        given = flag_values(args, *spellings)
        if other := set(given) - {str(value)}:
            cause = f"The recipe's args give {spellings[0]} {other.pop()}, but this launch needs {value}."
            raise SparkgapError(cause, fix=f"remove that flag and use {decided_by}.")
        if not given:
            added += [spellings[0], str(value)]
    return added


def private_address(context: RankContext) -> OwnedFlags:
    address: OwnedFlags = {("--host",): (ENGINE_HOST, "the `host` setting")}
    return address | {("--port",): (context.engine_port, "the `port` setting")} | context.private
