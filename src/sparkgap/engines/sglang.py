"""SGLang: every rank runs the same command but for its number, and only rank 0 serves the API."""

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

ENTRYPOINT = ["sglang", "serve"]
# `--tp` is an abbreviation that argparse resolves, and that many recipes use.
TENSOR_FLAGS = ("--tp-size", "--tensor-parallel-size", "--tp")
PIPELINE_FLAGS = ("--pp-size", "--pipeline-parallel-size")


class Sglang:
    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        yield from need_model(recipe)
        yield from need_even_spread(recipe)
        for flag in ("--api-key", "--admin-api-key"):
            if flag_values(recipe.args, flag):
                yield "args", f"{flag} would show a key to every user of the node.", "use the `api_key` setting."

    def program(self, recipe: Recipe) -> str:
        return (recipe.entrypoint or ENTRYPOINT)[0]

    def argv(self, recipe: Recipe, context: RankContext) -> list[str]:
        owned: dict[tuple[str, ...], tuple[object, str]] = {
            ("--model-path", "--model"): (context.model_folder, "the key `model`"),
            # A worker listens too, with a health route that says nothing of the engine. It stays private as well.
            **private_address(context),
            TENSOR_FLAGS: (recipe.tensor_ranks, "the key `tensor_parallel_size`"),
            PIPELINE_FLAGS: (recipe.pipeline_parallel_size, "the key `pipeline_parallel_size`"),
        }
        if recipe.nodes > 1:
            rendezvous = f"{context.head_address}:{context.rendezvous_port}"
            owned["--nnodes",] = recipe.nodes, "the key `required_nodes`"
            owned["--node-rank",] = context.rank, "the `workers` setting"
            owned["--dist-init-addr", "--nccl-init-addr"] = rendezvous, "the `workers` and `port` settings"
        flags = owned_flags(context.args, owned)
        if not flag_values(context.args, "--served-model-name"):
            flags += ["--served-model-name", _without_colon(context.served_name)]
        if "--enable-metrics" not in context.args:
            flags.append("--enable-metrics")  # The supervisor reads progress there, and SGLang has none by default.
        return [*(recipe.entrypoint or ENTRYPOINT), *flags, *context.args]

    def env(self, context: RankContext) -> dict[str, str]:
        return {
            "SGLANG_HOST_IP": context.address,
            "GLOO_SOCKET_IFNAME": context.interface,
            "NCCL_SOCKET_IFNAME": context.interface,
        } | context.env

    def model_id(self, context: RankContext) -> str:
        return ""


def _without_colon(name: str) -> str:
    """SGLang reads `model:adapter`, and refuses such a name. Clients still get it, from the gateway."""
    return name.replace(":", "-")
