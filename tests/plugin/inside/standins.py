"""Plain torch in the place of the kernels that need a GPU. Everything around them is the real code."""

import functools
import gc
from unittest import mock

import torch
from vllm.model_executor.layers.activation import SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.models.deepseek_v41.common import mm_preprocess
from vllm.models.deepseek_v41.nvidia import model_state

from sparkgap_vllm.exl3 import Experts, Linear, layers, reference
from sparkgap_vllm.exl3.storage import Storage
from sparkgap_vllm.synthetic import TINY, tokenizer
from tests.bed import standin_gpu

IMAGE_TOKEN = tokenizer.image_token_id(TINY["vocab_size"])
store, weight = Storage.load, functools.lru_cache(4)(reference.weight)


def store_and_keep(storage, expert, part, matrix):
    store(storage, expert, part, matrix)
    vars(storage).setdefault("kept", {})[expert, part] = matrix


def exl3_linear(linear, x):
    x = layers._activations(x, linear.storage, torch.bfloat16)
    parts = x.unbind(1) if x.dim() == 3 else [x] * linear.storage.parts
    return torch.cat([x.double() @ weight(linear.storage.kept[0, n]) for n, x in enumerate(parts)], 1).bfloat16()


def exl3_experts(experts, x, ids, weights):
    layers._activations(x, experts._gate_up, torch.bfloat16)
    gate_up, down = experts._gate_up.kept, experts._down.kept
    return reference.experts(
        x, ids, weights, lambda e: (gate_up[e, 0], gate_up[e, 1], down[e, 0]), experts._swiglu_limit
    ).bfloat16()


def bf16_experts(method, layer, x, topk_weights, topk_ids, **_):
    gate, up = torch.einsum("rkoi,ri->rko", layer.w13_weight[topk_ids].float(), x.float()).chunk(2, -1)
    limit = layer.swiglu_limit or torch.inf
    hidden = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return torch.einsum("rkoi,rki,rk->ro", layer.w2_weight[topk_ids].float(), hidden, topk_weights).bfloat16()


def route(router, hidden_states, router_logits, *_, **__):
    scores = torch.nn.functional.softplus(router_logits.float()).sqrt()
    ids = (scores + router.e_score_correction_bias).topk(router.top_k).indices
    weights = scores.gather(1, ids)
    return router.routed_scaling_factor * weights / weights.sum(1, keepdim=True), ids.int()


@functools.cache
def install():
    standin_gpu.allow_models()
    Storage.load, Linear.__call__, Experts.__call__ = store_and_keep, exl3_linear, exl3_experts
    UnquantizedFusedMoEMethod.apply, FusedTopKBiasRouter._compute_routing = bf16_experts, route
    SiluAndMulWithClamp.forward = SiluAndMulWithClamp.forward_native
    GateLinear.forward = lambda gate, x: (x.float() @ gate.weight.float().T, None)
    model_state.UvaBufferPool = model_state.DecoderReplayCudaGraphManager = mock.Mock()
    mm_preprocess.IMAGE_SENTINEL_BASE_ID = IMAGE_TOKEN  # vLLM's constant lies outside the tiny vocabulary
    gc.freeze()  # vLLM collects several times a load, and would walk all that its import made
