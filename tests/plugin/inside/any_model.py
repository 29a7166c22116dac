"""Whole forward passes of models other than DeepSeek-V4.1, with plain torch for attention and for routing."""

import contextlib
import itertools
import json
import os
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

from sparkgap_vllm.adapter import quantization, weights
from sparkgap_vllm.checkpoint.pack import Piece
from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3.storage import Storage
from tests.plugin.inside import engine, standins

FLAGS = ["--skip-tokenizer-init", "--kv-cache-dtype", "auto", "--attention-backend", "TRITON_ATTN"]
FLAGS += ["--ir-op-priority", '{"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}']
EAGER = {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": ["none"]}
NEED_TORCHVISION = [
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
]
sys.modules |= {f"transformers.models.{name}": mock.MagicMock() for name in NEED_TORCHVISION}
TOKENS = torch.arange(3, 300, 30)
standins.install()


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
def worker(argv, meeting, compilation=EAGER, **where):
    folder, *flags = argv
    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),  # or it imports vLLM anew
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(QwenGatedDeltaNetAttention, "forward_cuda", mix_by_head),
        mock.patch.object(BaseRouter, "select_experts", route),
        mock.patch.object(engine, "load_dspark_model", load_eagle_model),
        engine.worker([folder, *FLAGS, "-cc", json.dumps(compilation), *flags], meeting, **where) as loaded,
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


def compiled(argv, meeting):
    """For two numbers of rows: the hidden states from vLLM's torch.compile of the model, and those without it."""
    compilation = EAGER | {"mode": 3, "backend": "eager"}  # Inductor's passes name vLLM's compiled kernels.
    with mock.patch.dict(os.environ, VLLM_DISABLE_COMPILE_CACHE="1"), worker(argv, meeting, compilation) as loaded:
        results = []
        for tokens in (TOKENS, TOKENS[3:]):
            for skip in (False, True):
                with set_forward_context(None, loaded.config, skip_compiled=skip):
                    results.append(loaded.model(tokens.clone(), torch.arange(len(tokens))).float())
        return results, loaded.model.model.compiled


def order_of_work(argv, meeting):
    """What the loader did, in order, and the kernels that it compiled."""
    events = mock.Mock()
    events.read.side_effect, events.allocate.side_effect = Stored.read, Storage.__init__
    with (
        mock.patch.object(weights, "compile_ahead", events.compile),
        mock.patch.object(Stored, "read", lambda *args: events.read(*args)),
        mock.patch.object(Storage, "__init__", lambda *args: events.allocate(*args)),
        worker(argv, meeting),
    ):
        kernels, _ = events.compile.call_args.args
        return [name for name, _ in itertools.groupby(call[0] for call in events.mock_calls)], kernels


def refusal(argv, meeting):
    """Why the model is refused, and how many EXL3 matrices were read before that."""
    with mock.patch.object(Piece, "read", autospec=True, side_effect=Piece.read) as read:
        try:
            with worker(argv, meeting):
                return "served", read.call_count
        except Refusal as error:
            return str(error), read.call_count


def method_beside_another_plugin(asked_for):
    with mock.patch.object(quantization, "QUANTIZATION_METHODS", ["exl3"]):
        return quantization.Exl3Config.override_quantization_method({"quant_method": "exl3"}, asked_for)
