"""The weights of a DeepSeek-V4.1. Every part moves the logits, and rounding does not move them much."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from sparkgap_vllm.synthetic.sizes import VISION, Config
from sparkgap_vllm.synthetic.tensors import Lookup, Plain, Projection, Weight

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# With these nearer to 1, one near tie in a router sets off others in later layers and tokens.
EMBEDDING_SPREAD, ROUTED_GAIN = 3.0, 0.5
QUERY_GAIN = 1.5  # At 1, attention averages so many tokens that its output hardly matters.
FOUR_BIT_SHARED = {f"layers.{layer}" for layer in range(11, 30)}


def weights(config: Config) -> Iterator[Weight]:
    c = SimpleNamespace(**config)
    yield Plain("embed.weight", (c.vocab_size, c.hidden_size), spread=EMBEDDING_SPREAD)
    two_bits = range(18, 23) if _is_whole(c) else [4]
    for layer in range(c.num_hidden_layers):
        yield from _block(c, f"layers.{layer}", c.n_routed_experts, expert_bits=2 if layer in two_bits else 3)
        yield from _long_range(c, layer)
    for layer, rows in zip(c.engram_layer_ids, c.engram_num_embeddings, strict=True):
        yield from _engram(c, f"layers.{layer}.engram", rows)
    yield _norm("norm", c.hidden_size)
    yield Projection("head", c.hidden_size, c.vocab_size, 6, BF16)
    yield from _drafter(c)
    yield from _vision(SimpleNamespace(**config.get("vision", VISION)), c.hidden_size)


def _is_whole(c: SimpleNamespace) -> bool:
    """Forty layers have the widths of the 2.9-bit packs. A smaller model mixes them, to meet every kind of layer."""
    return bool(c.num_hidden_layers == 40)


def _norm(name: str, width: int) -> Plain:
    return Plain(f"{name}.weight", (width,), mean=1.0, spread=0.1)


def _dense(name: str, inputs: int, outputs: int, dtype_in_exl3: torch.dtype | None = None) -> Plain:
    return Plain(f"{name}.weight", (outputs, inputs), spread=inputs**-0.5, dtype_in_exl3=dtype_in_exl3)


def _block(c: SimpleNamespace, name: str, experts: int, expert_bits: float) -> Iterator[Weight]:
    mixes, streams = (2 + c.hc_mult) * c.hc_mult, c.hc_mult * c.hidden_size
    for part in ("attn", "ffn"):
        yield _norm(f"{name}.{part}_norm", c.hidden_size)
        yield Plain(f"{name}.hc_{part}_fn", (mixes, streams), F32, spread=streams**-0.5)
        yield Plain(f"{name}.hc_{part}_base", (mixes,), F32, spread=0.3)
        yield Plain(f"{name}.hc_{part}_scale", (3,), F32, mean=0.3, spread=0.05)
    yield from _attention(c, f"{name}.attn")
    yield _dense(f"{name}.ffn.gate", c.hidden_size, experts, F16)
    yield Plain(f"{name}.ffn.gate.bias", (experts,), F32, spread=0.02, dtype_in_exl3=F16)
    yield Plain(f"{name}.ffn.gate.bias_vl", (experts,), F32, spread=0.02)
    shared_bits = (4 if name in FOUR_BIT_SHARED else 5,) * 3 if _is_whole(c) else (5, 4, 5)
    yield from _expert(c, f"{name}.ffn.shared_experts", shared_bits, torch.float8_e4m3fn, gain=1.0)
    for expert in range(experts):
        yield from _expert(c, f"{name}.ffn.experts.{expert}", (expert_bits,) * 3, torch.int8, ROUTED_GAIN)


def _attention(c: SimpleNamespace, name: str) -> Iterator[Weight]:
    heads, groups = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
    yield Plain(f"{name}.attn_sink", (c.num_attention_heads,), F32)
    yield _norm(f"{name}.q_norm", c.q_lora_rank)
    yield _norm(f"{name}.kv_norm", c.head_dim)
    yield Projection(f"{name}.wq_a", c.hidden_size, c.q_lora_rank, 5)
    yield Projection(f"{name}.wkv", c.hidden_size, c.head_dim, 5 if _is_whole(c) else 6)
    yield Projection(f"{name}.wq_b", c.q_lora_rank, heads, 5, gain=QUERY_GAIN)
    yield Projection(f"{name}.wo_a", heads // c.o_groups, groups, 5, slices=c.o_groups)
    yield Projection(f"{name}.wo_b", groups, c.hidden_size, 5)


def _expert(
    c: SimpleNamespace, name: str, bits: tuple[float, ...], native: torch.dtype, gain: float
) -> Iterator[Weight]:
    yield Projection(f"{name}.w1", c.hidden_size, c.moe_intermediate_size, bits[0], native)
    yield Projection(f"{name}.w3", c.hidden_size, c.moe_intermediate_size, bits[1], native)
    yield Projection(f"{name}.w2", c.moe_intermediate_size, c.hidden_size, bits[2], native, gain)


def _long_range(c: SimpleNamespace, layer: int) -> Iterator[Weight]:
    name = f"layers.{layer}.attn"
    if layer in c.kv_source_layer_ids:
        for part in ("wkv", "wgate") if c.compress_ratios[layer] > 1 else ("wkv",):
            yield Projection(f"{name}.compressor.{part}", c.hidden_size, c.head_dim, 5, BF16)
        yield _norm(f"{name}.compressor.norm", c.head_dim)
        yield Projection(f"{name}.indexer.wk", c.head_dim, c.index_head_dim, 8, BF16)
        yield _norm(f"{name}.indexer.k_norm", c.index_head_dim)
    if layer in c.index_source_layer_ids:
        yield Projection(f"{name}.indexer.wq_b", c.q_lora_rank, c.index_n_heads * c.index_head_dim, 5)
        yield _dense(f"{name}.indexer.weights_proj", c.hidden_size, c.index_n_heads, F16)


def _engram(c: SimpleNamespace, name: str, rows: int) -> Iterator[Weight]:
    columns = (c.engram_max_ngram_size - 1) * c.engram_n_heads
    yield Lookup(f"{name}.embed", rows, c.engram_head_dim)
    yield Projection(f"{name}.wkv", columns * c.engram_head_dim, (c.hc_mult + 1) * c.hidden_size, 4)
    for part in ("q", "k"):
        yield Plain(f"{name}.{part}_weight", (c.hc_mult, c.hidden_size), mean=1.0, spread=0.1, dtype_in_exl3=F32)


def _drafter(c: SimpleNamespace) -> Iterator[Weight]:
    for stage in range(c.num_nextn_predict_layers):
        yield from _block(c, f"mtp.{stage}", c.dspark_n_routed_experts, expert_bits=4)
    yield Projection("mtp.0.main_proj", len(c.dspark_target_layer_ids) * c.hidden_size, c.hidden_size, 6)
    yield _norm("mtp.0.main_norm", c.hidden_size)
    last = f"mtp.{c.num_nextn_predict_layers - 1}"
    yield _norm(f"{last}.norm", c.hidden_size)
    yield Plain(f"{last}.markov_head.embed.weight", (c.vocab_size, c.dspark_markov_rank))
    yield _dense(f"{last}.markov_head.head", c.dspark_markov_rank, c.vocab_size, F16)
    yield _dense(f"{last}.confidence_head.proj", c.hidden_size + c.dspark_markov_rank, 1, F16)


def _vision(v: SimpleNamespace, hidden_size: int) -> Iterator[Weight]:
    width = v.hidden_size
    biased = {
        "vision.patch_embed.proj": (3 * v.patch_size**2, width),
        "aligner.w1": (width * v.downsample_ratio**2, hidden_size),
        "aligner.w2": (hidden_size, hidden_size),
    }
    for block in (f"vision.blocks.{index}" for index in range(v.num_hidden_layers)):
        biased |= {f"{block}.attn.wqkv": (width, 3 * width), f"{block}.attn.wo": (width, width)}
        yield from (_norm(f"{block}.norm1", width), _norm(f"{block}.norm2", width))
        yield _dense(f"{block}.mlp.w1", width, 2 * v.intermediate_size)
        yield _dense(f"{block}.mlp.w2", v.intermediate_size, width)
    for name, (inputs, outputs) in biased.items():
        yield from (_dense(name, inputs, outputs), Plain(f"{name}.bias", (outputs,), spread=0.1))
    yield _norm("vision.norm", width)
    yield from (Plain(f"image_{marker}", (hidden_size,)) for marker in ("start", "end", "newline"))
