"""What every kind of layer makes of the same inputs, with the ranks' shares put together by vLLM."""

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.forward_context import set_forward_context

from tests.plugin.inside import engine, steps

ROWS = 5


def rows(*shape, size=1.0):
    return (size * torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(0))).bfloat16()


def attention(worker, attn):
    hidden, query = rows(attn.hidden_size), rows(attn.q_lora_rank)
    yield "wq_a and wkv", attn._fused_wqa_wkv_gemm(hidden)
    yield "wq_b", tensor_model_parallel_all_gather(attn._wq_b_proj(query))
    heads = attn._alloc_attn_out(ROWS, hidden)
    heads[:, : attn.n_local_heads] = rows(attn.n_heads, attn.head_dim).chunk(worker.ranks, 1)[worker.rank]
    yield "wo_a and wo_b", attn._o_proj(heads, 7 * torch.arange(ROWS))
    if attn.compressor:
        yield "compressor", hidden @ attn.compressor.fused_wkv_wgate.weight.T
        yield "index keys", attn.indexer.wk(rows(attn.head_dim))[0]
    if attn.indexer:
        yield "index queries", attn.indexer.wq_b(query)[0]


def block(worker, layer):
    yield from attention(worker, layer.attn)
    # Large enough for the SwiGLU limit to bite.
    yield "experts", layer.ffn(rows(layer.hidden_size, size=6), torch.arange(ROWS))


def model(worker):
    hidden = rows(worker.backbone.config.hidden_size)
    yield "head", worker.model.compute_logits(hidden)
    for index in (2, 3, 4):
        yield from ((f"{index}: {name}", out) for name, out in block(worker, worker.backbone.layers[index]))
    if drafter := worker.drafter:
        yield "drafter's head", drafter.logits_processor(drafter.lm_head, hidden)
        yield "drafter's input", drafter.model.main_proj(hidden.repeat(1, 3))
        yield "drafter's context", drafter.model.context_wkv_proj(hidden)
        yield from ((f"drafter: {name}", out) for name, out in block(worker, drafter.model.layers[2]))


def describe(argv, meeting, **where):
    with engine.worker(argv, meeting, **where) as worker:
        with set_forward_context(None, worker.config):
            outputs = {name: out.float() for name, out in model(worker)}
        state = steps.model_state(worker)
        classes = [type(worker.backbone.layers[0].attn), *type(state).__mro__]
        return {
            "outputs": outputs,
            "classes": [cls.__name__ for cls in classes],
            "steps": list(steps.run(worker, state)),
        }
