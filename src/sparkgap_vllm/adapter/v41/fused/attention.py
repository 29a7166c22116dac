"""The attention sublayer. Its keys are compressed, stored and chosen beside wq_a and wq_b."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context, in_piecewise_cudagraph
from vllm.models.deepseek_v41.nvidia.dspark import _insert_context_kv

from sparkgap_vllm.adapter.v41.fused.parts import Fork, norm_of, side_streams, storage_of
from sparkgap_vllm.adapter.v41.fused.selected_keys import SelectedKeys
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.fused import between
from sparkgap_vllm.fused.between import Heads
from sparkgap_vllm.fused.streams import Mixed

COMPRESSING, INDEXING, STORING = range(3)  # the side streams
NOTHING_TO_INDEX = None, None, None


def attend(layer: Any, batch: Batch, mixed: Mixed, positions: torch.Tensor, keys: SelectedKeys) -> Any:
    attn, index = layer.attn, NOTHING_TO_INDEX
    norms, wq_a = (norm_of(attn.q_norm), norm_of(attn.kv_norm)), storage_of(attn.fused_wqa_wkv)
    x, inputs = between.normalize_inputs(batch, mixed.collapsed, norm_of(layer.attn_norm), wq_a)
    after_input = Fork()
    query, key, inputs = between.normalize_latents(batch, batch.multiply(inputs), *norms, storage_of(attn.wq_b), mixed)
    after_latents = Fork()
    queries, heads = (Heads(attn._alloc_attn_out(len(x), x), positions, attn.rotary_emb.cos_sin_cache) for _ in "qo")
    between.embed_queries(batch, batch.multiply(inputs), queries)

    if isinstance(metadata := get_forward_context().attn_metadata, dict):  # A trial run has no cache.
        with after_latents.aside(STORING):
            _insert_context_kv(attn, key, positions, metadata[attn.swa_cache_layer.prefix].slot_mapping)
    if attn.compressor is not None:
        with after_input.aside(COMPRESSING):
            _compress(attn, x, positions)
    if attn.indexer is not None:
        with after_input.aside(INDEXING):
            weights, _ = attn.indexer.weights_proj(x)
        with after_latents.aside(INDEXING):
            index = _choose_keys(attn, x, query, weights, positions)
    after_input.join()
    after_latents.join()

    with keys.shared_with(attn):
        attn._sparse_indexer_and_attn(x, *index, queries.values, key, positions, heads.values)
    groups = batch.multiply(between.rotate_heads(batch, heads, storage_of(attn.wo_a)))
    outputs = batch.multiply(between.rotate_through(batch, groups, storage_of(attn.wo_b)))
    return get_tp_group().all_reduce(batch.finish(outputs, None, x.dtype))


def _compress(attn: Any, x: torch.Tensor, positions: torch.Tensor) -> None:
    compressed = attn.compressor(attn.compressor.fused_wkv_wgate(x), positions)
    attn.compressor.insert_cache(compressed, positions, attn.rotary_emb)
    if attn.indexer is not None:
        attn.indexer._produce_k(compressed, positions, attn.indexer_rotary_emb)


def _choose_keys(attn: Any, x: torch.Tensor, query: torch.Tensor, weights: torch.Tensor, positions: Any) -> Any:
    """Returns what is left for the indexer to do just before attention: a piecewise graph must leave both out."""
    queries, scales, weights = index = attn.indexer.forward_q(query, None, weights, positions, attn.indexer_rotary_emb)
    if in_piecewise_cudagraph():
        return index
    if attn.compressor is not None:
        side_streams[INDEXING].wait_stream(side_streams[COMPRESSING])
    attn.indexer.indexer_op(x, queries if scales is None else (queries, scales), None, weights)
    return NOTHING_TO_INDEX
