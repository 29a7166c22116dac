"""The sublayer of experts. The router works beside the shared expert's first matrices."""

import math
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from sparkgap_vllm.adapter.v41.fused.parts import Fork, norm_of, storage_of
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.fused import between
from sparkgap_vllm.fused.between import Halfway
from sparkgap_vllm.fused.router import Router, route
from sparkgap_vllm.fused.streams import Mixed

IMAGE_TOKENS = 5  # from the model's `image_sentinel_lo` on


def feed_forward(layer: Any, batch: Batch, mixed: Mixed, tokens: torch.Tensor) -> Any:
    moe, norm = layer.ffn, norm_of(layer.ffn_norm)
    gate, image_tokens = moe.gate, range(moe.image_sentinel_lo, moe.image_sentinel_lo + IMAGE_TOKENS)
    biases = gate.e_score_correction_bias, gate.bias_vl
    router = Router(norm, gate.weight, *biases, image_tokens, moe.n_activated_experts, moe.routed_scaling_factor)
    gate_up, down = moe.experts.routed_experts.quant_method.experts.storages

    after_mix = Fork()
    x, inputs = between.normalize_inputs(batch, mixed.collapsed, norm, storage_of(moe.shared_experts.gate_up_proj))
    of_shared = Halfway(batch, batch.multiply(inputs), storage_of(moe.shared_experts.down_proj))
    with after_mix.aside(0):
        ids, weights = route(router, mixed.collapsed, tokens, get_moe_padding_mask(len(x)))
    after_mix.join()

    routed = Batch(gate_up, len(x), ids)
    of_routed = Halfway(routed, routed.project(gate_up, x), down)
    for_routed, for_shared = between.gate_experts(of_routed, of_shared, moe.swiglu_limit or math.inf, mixed)
    out = between.sum_experts(routed, routed.multiply(for_routed), weights, batch.multiply(for_shared, at_once=True))
    return get_tp_group().all_reduce(out)
