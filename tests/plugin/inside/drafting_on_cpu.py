"""What `drafting` records, in the whole engine on the CPU and for fewer tokens."""

from tests.plugin.inside import whole

# isort: split
import os
from unittest import mock

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm import _custom_ops, distributed
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter

from tests.plugin.inside import drafting, logits, standins

FLAGS = [*whole.FLAGS, "--max-model-len", "1024", "--max-num-batched-tokens", "256", "--max-num-seqs", "4"]
logits.TOKEN_IDS = (10, 900)
drafting.PROSE_PROMPT = 9
drafting.PROSE_TOKENS, drafting.FILE_TOKENS, drafting.EDIT_EVERY = 8, 52, 44


def route_live_rows(router, hidden_states, *args, **options):
    """As vLLM's kernel does."""
    weights, ids = standins.route(router, hidden_states, *args, **options)
    is_dead = get_moe_padding_mask(len(ids))[:, None]
    return weights.masked_fill(is_dead, 0), ids.masked_fill(is_dead, -1)


def store(builder, pointers, values, mask, *rest, stock=InterpreterBuilder.create_masked_store):
    """The grammar's kernel broadcasts a scalar condition, of which Triton's interpreter makes integers."""
    return stock(builder, pointers, values, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)


def embed_own_tokens(ids, weight, first, end, *_):
    return weight[(ids - first).clamp(0, end - first - 1)] * ((first <= ids) & (ids < end))[:, None]


_custom_ops.vocab_parallel_embedding = embed_own_tokens
FusedTopKBiasRouter._compute_routing, InterpreterBuilder.create_masked_store = route_live_rows, store


def record(argv, out, runs):
    engine = drafting.record(["--model", *argv, *FLAGS, "--language-model-only"], out, runs)
    counters = {metric.name: metric.value for metric in engine.get_metrics() if hasattr(metric, "value")}
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
    return torch.load(out) | {"counters": counters}


def record_as_rank(argv, out, runs, rank, port):
    group = {
        "WORLD_SIZE": "2",
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    flags = ["--distributed-executor-backend", "external_launcher", "--disable-custom-all-reduce", "-tp", "2"]
    with mock.patch.dict(os.environ, group):
        return record([*argv, *flags], out, runs)
