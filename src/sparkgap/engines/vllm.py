"""vLLM, across nodes with its `mp` backend: rank 0 serves HTTP and the others are headless."""

from collections.abc import Iterator

from sparkgap.engines.base import (
    RankContext,
    RecipeFault,
    flag_values,
    need_even_spread,
    need_model,
    owned_flags,
    private_address,
)
from sparkgap.recipes.recipe import Recipe

ENTRYPOINT = ["vllm", "serve"]
MOST_GRAPH_ROWS = 2**16  # far past any real batch; it keeps the list short whatever a setting says


def graph_grid(most: int) -> list[int]:
    """The CUDA graphs that vLLM captures, in rows, when it is told only the largest."""
    most = min(most, MOST_GRAPH_ROWS)
    return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, most + 1, 16)) if size <= most]


class Vllm:
    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        yield from need_model(recipe)
        yield from need_even_spread(recipe)
        if flag_values(recipe.args, "--api-key"):
            yield "args", "--api-key would show a key to every user of the node.", "use the `api_key` setting."
        if "--headless" in recipe.args:
            yield "args", "--headless would leave no rank to serve.", "remove it; sparkgap adds it for the workers."

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or ENTRYPOINT)[0]

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]:
        owned = private_address(context) if context.rank == 0 else {}
        owned["--tensor-parallel-size", "-tp"] = recipe.tensor_ranks, "the key `tensor_parallel_size`"
        owned["--pipeline-parallel-size", "-pp"] = recipe.pipeline_parallel_size, "the key `pipeline_parallel_size`"
        if recipe.nodes > 1:
            owned["--distributed-executor-backend",] = recipe.distributed_backend, "the key `distributed_backend`"
            owned["--nnodes", "-n"] = recipe.nodes, "the key `required_nodes`"
            owned["--node-rank", "-r"] = context.rank, "the `workers` setting"
            owned["--master-addr",] = context.head_address, "the `workers` setting"
            owned["--master-port",] = context.rendezvous_port, "the `port` setting, from which it follows"
        flags = owned_flags(context.args, owned) + ["--headless"] * (context.rank > 0)
        if not flag_values(context.args, "--served-model-name"):
            flags = ["--served-model-name", context.served_name, *flags]
        return [*(recipe.entrypoint or ENTRYPOINT), context.model_folder, *flags, *context.args]

    def env(self, context: RankContext) -> dict[str, str]:
        return {
            "VLLM_HOST_IP": context.address,
            "GLOO_SOCKET_IFNAME": context.interface,
            "NCCL_SOCKET_IFNAME": context.interface,
            "VLLM_NO_USAGE_STATS": "1",
            # A first boot compiles for longer than vLLM's own limit; the supervisor has `start_timeout_s`.
            "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
        } | context.env

    def model_id(self, context: RankContext) -> str:
        return ""
