"""Sends a long step through the kernels that work in place. Any other step, or any other case, stays vLLM's.

Each hook overwrites a tensor that vLLM 0.36 does not read again. Only `write_kv` mixes streams that are still needed.
"""

import functools
from typing import Any

import torch
from vllm.models.deepseek_v41.attention import DeepseekV4Attention
from vllm.models.deepseek_v41.nvidia import model as backbone

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.exl3 import compile_ahead
from sparkgap_vllm.in_place import Boundary, Mixer, needed, rotate_heads, suits

MIN_ROWS = 1024  # A shorter step's streams stay in L2, or nearly.
ENGRAM_ROWS = 4096  # at a time. Their keys and values take 50 KB each, and with several ranks over twice that.


def install(model: Any) -> None:
    """`model` is vLLM's DeepseekV4Model."""
    device, hidden = model.norm.weight.device, model.config.hidden_size
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 9 or not suits(hidden, model.hc_mult):
        return
    if model.fuse_mhc_all_reduce or model.column_gathers:  # These need links between GPUs that Sparks do not have.
        return
    if not contract.is_tested():  # No list of names can show which tensors another release reads again.
        return log.warning("sparkgap: in_place is off, since it needs vLLM %s.", contract.TESTED)
    if (model.vllm_config.compilation_config.max_cudagraph_capture_size or 0) >= MIN_ROWS:
        return log.warning("sparkgap: in_place is off, since steps of %d tokens have CUDA graphs.", MIN_ROWS)
    contract.require(contract.IN_PLACE)
    compile_ahead(needed(hidden), device)
    _rebind_boundaries()
    for layer in model.layers:
        _rotate_in_place(layer.attn)
        _allocate_after_indexer(layer.attn)
        if layer.engram:
            _add_engram_in_slices(layer.engram)
    if replay := model.decoder_replay_layers:
        replay.write_batch_kv = functools.partial(_write_kv, model.layers[model.decoder_replay_start])
    log.info("sparkgap: steps of %d tokens or more work in place.", MIN_ROWS)


def _is_long(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and len(tensor) >= MIN_ROWS


@functools.cache
def _rebind_boundaries() -> None:
    stock_post, stock_post_pre = backbone.mhc_post_tilelang, backbone.mhc_shifted_post_pre

    def post(*left: Any) -> Any:
        if not _is_long(left[0]):
            return stock_post(*left)
        (boundary := Boundary(*left)).add()
        left[0].set_()  # frees the output, though the layer's caller holds it until the layer's end
        return boundary.streams

    def post_pre(*args: Any, **given: Any) -> Any:
        if not _is_long(args[0]) or any(map(given.get, ("capture_aux", "stream", "reduce_results"))):
            return stock_post_pre(*args, **given)
        boundary, projection, mixer = Boundary(*args[:4]), args[4], Mixer(*args[5:])
        collapsed = boundary.collapse(given["pre_mix"], given["norm_weight"], given["norm_eps"], updates=True)
        args[0].set_()
        mixes, squares = _project(boundary.streams.flatten(1), projection)
        pre, post, comb = mixer.coefficients(mixes, squares, projection.shape[1])
        return boundary.streams, post, comb, collapsed, pre, None

    backbone.mhc_post_tilelang, backbone.mhc_shifted_post_pre = post, post_pre


def _project(streams: torch.Tensor, projection: torch.Tensor) -> Any:
    """With vLLM's own kernel, in a number of splits that its warm-up has compiled."""
    from vllm.model_executor.kernels.mhc import tilelang, warmup  # These import TileLang.
    from vllm.utils import deep_gemm

    rows, width = streams.shape
    if not deep_gemm.is_deep_gemm_supported():
        return tilelang._hc_prenorm_gemm_outputs(streams, projection, hidden_size=width, hc_mult=1)
    splits = warmup.compute_mhc_pre_num_splits(width, rows)
    mixes, squares = projection.new_empty(splits, rows, len(projection)), projection.new_empty(splits, rows)
    deep_gemm.tf32_hc_prenorm_gemm(streams, projection, mixes, squares, splits)
    return mixes, squares


def _write_kv(layer: Any, *args: Any) -> None:
    """The first of the layers that see only a chunk's end. It then starts again from the same streams."""
    output, positions, _, pre, post, comb, residual = args
    if not _is_long(output):
        return layer.write_kv(*args)  # type: ignore[no-any-return]
    norm = layer.attn_norm.weight, layer.attn_norm.variance_epsilon
    layer.attn.forward_kv(positions, Boundary(output, residual, post, comb).collapse(pre, *norm, updates=False))


def _add_engram_in_slices(engram: Any) -> None:
    stock = engram.forward

    def forward(residual: torch.Tensor, hash_ids: torch.Tensor, mask: torch.Tensor) -> Any:
        if not _is_long(residual):
            return stock(residual, hash_ids, mask)
        whole = residual, engram.embed(hash_ids).flatten(-2), mask
        for own, rows, own_mask in zip(*(torch.split(each, ENGRAM_ROWS) for each in whole), strict=True):
            own.copy_(engram._post_wkv(own, engram.wkv(rows), own_mask, len(own)))
        return residual

    engram.forward = forward


def _allocate_after_indexer(attention: Any) -> None:
    """vLLM makes room for attention's output first of all, so it lies unused beside the indexer's scores."""
    stock_allocate, stock_attend = attention._alloc_attn_out, attention.forward_mqa

    def allocate(rows: int, hidden: torch.Tensor) -> Any:
        return stock_allocate(0 if rows >= MIN_ROWS else rows, hidden)

    def attend(q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, out: Any) -> Any:
        if _is_long(q) and not len(out):
            out.resize_(len(q), *out.shape[1:])
        return stock_attend(q, kv, positions, out)

    if type(attention)._alloc_attn_out is DeepseekV4Attention._alloc_attn_out:  # Others give more than a tensor.
        attention._alloc_attn_out, attention.forward_mqa = allocate, attend


def _rotate_in_place(attention: Any) -> None:
    """The queries, and attention's output on its way to `wo_a`."""
    stock_queries, stock_groups = attention._fused_qnorm_rope_kv_insert, attention.wo_a.grouped_input
    cache, is_plain = attention.swa_cache_layer, not (attention.accepts_unnormed_unroped_query or attention.use_pcp)

    def queries(q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, metadata: Any) -> Any:
        if not (_is_long(q) and isinstance(metadata, dict) and cache.kv_cache.dtype == torch.uint8):
            return stock_queries(q, kv, positions, metadata)
        cos_sin, slots = attention.rotary_emb.cos_sin_cache, metadata[cache.prefix].slot_mapping
        torch.ops._C.fused_deepseek_v4_kv_rope_insert(
            kv, cache.kv_cache, slots, positions, cos_sin, cache.block_size, None, attention.kv_mxfp8
        )
        return rotate_heads(q, positions, cos_sin)

    def groups(out: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, **shape: int) -> Any:
        if not _is_long(out):
            return stock_groups(out, positions, cos_sin, **shape)
        return rotate_heads(out, positions, cos_sin, back=True).view(len(out), shape["n_groups"], -1)

    attention.wo_a.grouped_input = groups
    if is_plain and attention.n_local_heads == attention.padded_heads:
        attention._fused_qnorm_rope_kv_insert = queries
