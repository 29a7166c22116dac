"""The plugin's hooks around GB10's attention class, whose own code runs up to a stand-in for FlashInfer's kernel."""

import contextlib
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v41.nvidia import flashinfer_sparse

from sparkgap_vllm.adapter.v41 import in_place
from sparkgap_vllm.adapter.v41.fused import attention as fused_attention
from sparkgap_vllm.adapter.v41.fused import selected_keys
from tests.plugin.inside import engine, fused

BLOCK_TOKENS, BLOCKS = 128, 4


def flashinfer(kernel):
    return mock.patch.multiple(
        flashinfer_sparse, flashinfer_trtllm_batch_decode_sparse_mla_dsv4=kernel, get_flashinfer_dsv4_workspace=id
    )


def bind_caches(attentions):
    for attn in attentions:
        attn.kv_cache = attn.swa_cache_layer.kv_cache = torch.zeros(1, 1, 1, dtype=torch.uint8)


def metadata(streams, prompts):
    """Of a step whose requests have these numbers of rows. Each cache has its own table of blocks."""
    counts = torch.tensor([*streams, *prompts])
    rows = torch.zeros(int(counts.sum()), dtype=torch.int32)

    def of_a_cache():
        return SimpleNamespace(
            num_decodes=len(streams),
            num_decode_tokens=sum(streams),
            num_prefills=len(prompts),
            num_prefill_tokens=sum(prompts),
            query_start_loc_cpu=torch.cat([counts[:1] * 0, counts.cumsum(0)]),
            token_to_req_indices=torch.repeat_interleave(counts).int(),
            is_valid_token=rows == 0,
            block_size=BLOCK_TOKENS,
            block_table=torch.randint(10_000, (len(counts), BLOCKS), dtype=torch.int32),
            **dict.fromkeys(["decode_swa_indices", "decode_swa_lens", "prefill_swa_indices", "prefill_swa_lens"], rows),
            slot_mapping=rows,
        )

    class ByLayer(defaultdict):
        get = defaultdict.__getitem__

    return ByLayer(of_a_cache)


def selected(argv, meeting, steps):
    """The slots that each layer attends to in these fused steps: as the plugin shares them, and as vLLM finds them."""
    with fused.noting_kernels(argv, meeting) as (worker, *_):
        layers, chosen = list(worker.backbone.layers), worker.backbone.topk_indices_buffer
        bind_caches(layer.attn for layer in layers)
        for indexer in filter(None, (layer.attn.indexer for layer in layers)):
            indexer.indexer_op.forward = lambda *_: chosen.random_(-1, BLOCKS * BLOCK_TOKENS // 2)

        def run():
            torch.manual_seed(0)
            kernel, look_up = mock.Mock(), flashinfer_sparse.compute_global_topk_indices_and_lens
            counted = mock.Mock(wraps=look_up, __name__=look_up.__name__)
            with (
                flashinfer(kernel),
                mock.patch.multiple(fused_attention, _compress=mock.Mock(), _insert_context_kv=mock.Mock()),
                mock.patch.object(flashinfer_sparse, look_up.__name__, counted),
                mock.patch.object(selected_keys, look_up.__name__, counted),
            ):
                for streams, prompts in steps:
                    with set_forward_context(metadata(streams, prompts), worker.config):
                        fused.step(layers, sum(streams) + sum(prompts))
            slots = (call.kwargs["extra_sparse_indices"] for call in kernel.call_args_list)
            return {"slots": [each.tolist() for each in slots if each is not None], "look-ups": counted.call_count}

        shared = run()
        with mock.patch.object(selected_keys.SelectedKeys, "shared_with", lambda *_: contextlib.nullcontext()):
            return shared, run()


def rotate_heads(heads, positions, cos_sin, back=False):
    turns = torch.complex(*cos_sin[positions, None].chunk(2, -1))
    ends = heads[..., -cos_sin.shape[1] :]
    pairs = torch.view_as_complex(ends.float().unflatten(-1, (-1, 2)))
    ends.copy_(torch.view_as_real(pairs * (turns.conj() if back else turns)).flatten(-2))
    return heads


def rotate_and_pad(queries, keys, cache, slots, positions, cos_sin, padded_heads, *_):
    padding = 0, 0, 0, padded_heads - queries.shape[1]
    return torch.nn.functional.pad(rotate_heads(queries.clone(), positions, cos_sin), padding)


def long_step(argv, meeting, rows=12):
    """A window layer's output for a stream beside a prompt: as vLLM computes it, and in place."""
    stored = mock.Mock()
    with (
        engine.worker(argv, meeting) as worker,
        flashinfer(lambda query, out, **_: out.copy_(query.tanh())),
        mock.patch.multiple(in_place, MIN_ROWS=rows, rotate_heads=rotate_heads),
        mock.patch.multiple(
            torch.ops._C,
            create=True,
            fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert=rotate_and_pad,
            fused_deepseek_v4_kv_rope_insert=stored,
        ),
        set_forward_context(metadata([3], [rows - 3]), worker.config),
    ):
        bind_caches([attn := worker.backbone.layers[0].attn])
        attn.aux_stream_list = None
        hidden = torch.randn(rows, attn.hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16()
        stock = attn(7 * torch.arange(rows), hidden)
        in_place._rotate_in_place(attn)
        in_place._allocate_after_indexer(attn)
        found = attn(7 * torch.arange(rows), hidden)
        return {"stock": stock.float(), "in place": found.float(), "keys stored": stored.call_count}
