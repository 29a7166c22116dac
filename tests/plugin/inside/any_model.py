"""Whole forward passes of models other than DeepSeek-V4.1, with plain torch for attention and for routing."""

import contextlib
import sys
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import registry
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from sparkgap_vllm.adapter import weights
from tests.plugin.inside import engine

FLAGS = ["--skip-tokenizer-init", "--kv-cache-dtype", "auto", "--attention-backend", "TRITON_ATTN", "--enforce-eager"]
FLAGS += [
    "-cc",
    '{"custom_ops": ["none"]}',
    "--ir-op-priority",
    '{"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}',
]
NEED_TORCHVISION = [
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
]
sys.modules |= {f"transformers.models.{name}": mock.MagicMock() for name in NEED_TORCHVISION}
TOKENS = torch.arange(3, 300, 30)


def attend(attn, query, key, value, *_, **__):
    heads = (x.view(len(x), -1, attn.head_size).transpose(0, 1).float() for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1).bfloat16()


def mix_by_head(mixer, hidden_states, **_):
    """In the place of linear attention: it too pairs each head's query, key, value and gate."""
    widths = [width // mixer.tp_size for width in (mixer.key_dim, mixer.key_dim, mixer.value_dim, mixer.value_dim)]
    parts = mixer.in_proj_qkvz(hidden_states)[0].split(widths, 1)
    query, key, value, gate = (part.view(len(part), -1, mixer.head_k_dim) for part in parts)
    return mixer.out_proj(((query - 2 * key).repeat_interleave(2, 1) + value * gate.sigmoid()).flatten(1))[0]


def route(router, hidden_states, router_logits, **_):
    """The choice is fixed, since a near tie would part the two models that are compared."""
    ids = torch.arange(2 * len(router_logits)).view(-1, 2) % router_logits.shape[1]
    return router_logits.float().gather(1, ids).sigmoid(), ids.int()


@contextlib.contextmanager
def worker(argv, meeting, **where):
    folder, *flags = argv
    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),  # or it imports vLLM anew
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(QwenGatedDeltaNetAttention, "forward_cuda", mix_by_head),
        mock.patch.object(BaseRouter, "select_experts", route),
        mock.patch.object(engine, "load_dspark_model", load_eagle_model),
        engine.worker([folder, *FLAGS, *flags], meeting, **where) as loaded,
    ):
        for module in loaded.model.modules():
            if isinstance(module, VocabParallelEmbedding):
                module.use_fused_embedding = False  # a compiled kernel
        yield loaded


def describe(argv, meeting, **where):
    """The logits of the model and of its drafter, and the matrices that were decoded to BF16."""
    decode = mock.patch.object(weights.Weights, "_decode", autospec=True, side_effect=weights.Weights._decode)
    with decode as decoded, worker(argv, meeting, **where) as loaded, torch.compiler.set_stance("force_eager"):
        positions, logits = torch.arange(len(TOKENS)), []
        with set_forward_context(None, loaded.config):
            hidden = loaded.model(TOKENS, positions)
            logits.append(loaded.model.compute_logits(hidden))
            if loaded.drafter:
                drafted, _ = loaded.drafter(TOKENS, positions, hidden)
                logits.append(loaded.drafter.compute_logits(drafted))
    return {
        "logits": torch.cat(logits).float(),
        "decoded": sorted(call.args[1].name for call in decoded.call_args_list),
    }
