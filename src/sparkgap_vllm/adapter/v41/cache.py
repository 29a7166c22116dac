"""Sizes the KV cache from the context, with vLLM's own account of what a request takes on this GPU."""

from typing import Any

from vllm.v1.core import kv_cache_planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

from sparkgap_vllm.adapter import log
from sparkgap_vllm.errors import Refusal

# A decoding stream's sliding windows and part-filled blocks. The launcher's memory plan has the same figure.
STREAM_BYTES = 16 * 2**20


def check_fixed(config: Any) -> None:
    if config.cache_config.enable_extensible_kv_cache:
        raise Refusal('"fit_cache" fixes the size of the KV cache. Add `--no-enable-extensible-kv-cache`.')


def fit(worker: Any) -> None:
    """Sets `kv_cache_memory_bytes`. A size that the user gave stays, unless vLLM could not start with it."""
    config = worker.vllm_config
    context, streams = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [worker.get_kv_cache_layer_configs()])
    builder = get_kv_cache_config_builder(config)
    block_bytes = kv_cache_planning._pool_bytes_per_block_from_builder(builder, config, groups)
    blocks = [(group.max_allocated_blocks_per_request(config), group.block_size) for group in groups]
    one_request = block_bytes * sum(count for count, _ in blocks)
    least = one_request + streams * STREAM_BYTES

    if given := config.cache_config.kv_cache_memory_bytes:
        if given >= one_request + block_bytes:  # vLLM keeps one block empty
            return
        size = least
        message = "sparkgap: a KV cache of %.2f GiB cannot hold %d tokens, so it gets %.2f. Lower the context to save."
        log.warning(message, given / 2**30, context, size / 2**30)
    else:
        # A whole context for each stream, up to the model's longest in all. Windows do not grow with the context.
        tokens = min(streams * context, max(context, config.model_config.hf_text_config.max_position_embeddings))
        context_bytes = block_bytes * sum(count for count, block_tokens in blocks if count * block_tokens >= context)
        size = least + context_bytes * (tokens - context) // context
        log.info("sparkgap: the KV cache gets %.2f GiB, for %d tokens.", size / 2**30, tokens)
    config.cache_config.kv_cache_memory_bytes = size
