"""SGLang: every rank runs the same command but for its number, and only rank 0 serves the API."""

from collections.abc import Sequence

from sparkgap.engines.base import Engine, OwnedFlags, RankContext, flag_values, owned_flags, private_address
from sparkgap.node import private
from sparkgap.recipes.recipe import Recipe

# `--tp` is an abbreviation that argparse resolves, and that many recipes use.
TENSOR_FLAGS = ("--tp-size", "--tensor-parallel-size", "--tp")
PIPELINE_FLAGS = ("--pp-size", "--pipeline-parallel-size")


class Sglang(Engine, name="sglang"):
    entrypoint = ["sglang", "serve"]
    spellings = {
        "context": "--context-length CONTEXT_LENGTH",
        "streams": "--max-running-requests MAX_RUNNING_REQUESTS",
        "drafts": "--speculative-dspark-block-size DSPARK_BLOCK_SIZE",
        "fraction": "--mem-fraction-static MEM_FRACTION_STATIC",
        "pool_tokens": "--max-total-tokens MAX_TOTAL_TOKENS",
        "chunk": "--chunked-prefill-size CHUNKED_PREFILL_SIZE",
        "block": "--page-size",
        "graph_streams": "--cuda-graph-max-bs-decode --cuda-graph-max-bs CUDA_GRAPH_MAX_BS_DECODE",
        "tensor_ranks": "--tp-size --tensor-parallel-size --tp TP_SIZE",
        "nodes": "--nnodes NNODES",
        "expert_ranks": "--ep-size --expert-parallel-size --ep EP_SIZE",
    }
    key_flags = ("--api-key", "--admin-api-key")
    private_flag, private_file = "--config", private.KEY_AS_YAML  # It has no socket, and no variable for its key.
    package = "sglang"
    multi_node = True
    splits_weights = True
    splits_experts_evenly = True
    refuses_bad_values = True
    long_context_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    dummy_weights = {"--load-format": "dummy", "--model-loader-extra-config": ""}
    small_pool = {"--max-total-tokens": str(2**17)}
    graphs_captured = r"Capture .*(?i:cuda graph) end"

    def arguments(self, recipe: Recipe, context: RankContext) -> list[str]:
        owned: OwnedFlags = {("--model-path", "--model"): (context.model_folder, "the key `model`")}
        owned |= private_address(context)  # A worker listens too, with a health route that says nothing of the engine.
        owned[TENSOR_FLAGS] = recipe.tensor_ranks, "the key `tensor_parallel_size`"
        owned[PIPELINE_FLAGS] = recipe.pipeline_parallel_size, "the key `pipeline_parallel_size`"
        if recipe.nodes > 1:
            rendezvous = f"{context.head_address}:{context.rendezvous_port}"
            owned["--nnodes",] = recipe.nodes, "the key `required_nodes`"
            owned["--node-rank",] = context.rank, "the `workers` setting"
            owned["--dist-init-addr", "--nccl-init-addr"] = rendezvous, "the `workers` and `port` settings"
        flags = owned_flags(context.args, owned)
        if not flag_values(context.args, "--served-model-name"):
            # SGLang reads `model:adapter`, and refuses such a name. Clients still get it, from the gateway.
            flags += ["--served-model-name", context.served_name.replace(":", "-")]
        # The supervisor reads progress in the metrics, and the request log has the cached tokens.
        flags += [flag for flag in ("--enable-metrics", "--enable-cache-report") if flag not in context.args]
        return [*flags, *context.args]

    def can_be_private(self, args: Sequence[str]) -> bool:
        return not flag_values(args, "--config")  # It reads only one such file.

    def env(self, context: RankContext) -> dict[str, str]:
        interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), context.interface)
        return {"SGLANG_HOST_IP": context.address} | interfaces | context.env
