"""vLLM, across nodes with its `mp` backend: rank 0 serves HTTP and the others are headless."""

from collections.abc import Iterator

from sparkgap.engines.base import Engine, RankContext, RecipeFault, flag_values, owned_flags, private_address
from sparkgap.node import private
from sparkgap.recipes.recipe import Recipe

TOKEN_DETAILS = ("--enable-prompt-tokens-details", "--no-enable-prompt-tokens-details")


class Vllm(Engine, name="vllm"):
    entrypoint = ["vllm", "serve"]
    spellings = {
        "context": "--max-model-len",
        "streams": "--max-num-seqs",
        "drafts": "--speculative-config.num_speculative_tokens --spec-tokens",
        "fraction": "--gpu-memory-utilization",
        "share_gib": "--gpu-memory-utilization-gb",  # of a patch for Sparks
        "pool_bytes": "--kv-cache-memory-bytes --kv-cache-memory",
        "batch_tokens": "--max-num-batched-tokens",
        "block": "--block-size",
        "graph_rows": "--max-cudagraph-capture-size --compilation-config.max_cudagraph_capture_size",
        "tensor_ranks": "--tensor-parallel-size -tp",
        "nodes": "--nnodes",
        "temperature": "--override-generation-config.temperature",
        "top_p": "--override-generation-config.top_p",
    }
    key_flags = ("--api-key",)
    # Its key would leave /invocations, /tokenize and others open. With a socket, it opens no port.
    private_flag, private_file = "--uds", private.SOCKET
    package = "vllm"
    multi_node = True
    splits_weights = True
    refuses_bad_values = True
    refuses_unknown_tensors = True
    default_memory_fraction = 0.92
    long_context_variable = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    dummy_weights = {"--load-format": "dummy", "--model-loader-extra-config": ""}
    # With a pool of a fixed size, the share is only what must be free at the start.
    small_share = {"--gpu-memory-utilization": "0.05", "--gpu-memory-utilization-gb": ""}
    small_pool = {"--kv-cache-memory-bytes": str(4 * 2**30), "--kv-cache-memory": ""}
    graphs_captured = "Graph capturing finished"

    def validate(self, recipe: Recipe) -> Iterator[RecipeFault]:
        yield from super().validate(recipe)
        if "--headless" in recipe.args:
            yield "args", "--headless would leave no rank to serve.", "remove it; sparkgap adds it for the workers."

    def arguments(self, recipe: Recipe, context: RankContext) -> list[str]:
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
        if context.rank == 0 and not flag_values(context.args, *TOKEN_DETAILS):
            flags.append(TOKEN_DETAILS[0])  # for the cached tokens in the request log
        return [context.model_folder, *flags, *context.args]

    def env(self, context: RankContext) -> dict[str, str]:
        return {
            "VLLM_HOST_IP": context.address,
            "GLOO_SOCKET_IFNAME": context.interface,
            "NCCL_SOCKET_IFNAME": context.interface,
            "VLLM_NO_USAGE_STATS": "1",
            # A first boot compiles for longer than vLLM's own limit; the supervisor has `start_timeout_s`.
            "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
        } | context.env
