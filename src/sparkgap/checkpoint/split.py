"""How an engine splits a checkpoint's tensors among its ranks, and what a decode step reads of them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from sparkgap.checkpoint.contents import ENGRAM_TABLE, Group
from sparkgap.checkpoint.shape import Shape
from sparkgap.node.headers import bits_of

Part = Literal["experts", "dense", "embedding", "drafter", "vision", "engram"]

VISION = re.compile(r"(model\.)?(vision|visual|aligner|image_|connector|multi_modal_projector|audio_|embed_vision)")
DRAFTER = re.compile(r"(model\.)?mtp[._]")
LAYER = re.compile(r"\blayers\.(\d{1,6})\.")
EMBEDDING = re.compile(r"^embed\.|\b(embed_tokens|wte|embeddings)\b")
# What every rank holds whole: the projections into a latent, the indexer, routers and the mixing of streams.
REPLICATED = re.compile(
    r"attn\.(wq_a|wkv|compressor|indexer)\.|\.(q_a_proj|kv_a_proj_with_mqa|gate|router|main_proj|markov_head)\."
    r"|\bhc_|engram\.[qk]_weight"
)
BY_KV_HEAD = re.compile(r"\.[kv]_proj\.")
BY_INPUT = re.compile(r"\.(w2|wo_b|o_proj|down_proj)\.")


@dataclass(frozen=True)
class Layout:
    tensor_ranks: int = 1
    stages: int = 1
    drafts: bool = False
    images: bool = True
    # The width that floating-point weights are cast to; 0 leaves them as they are stored.
    float_bits: int = 0


def part_of(name: str, shape: Shape) -> Part:
    if ENGRAM_TABLE in name:
        return "engram"
    if VISION.match(name):
        return "vision"
    # Some checkpoints number their draft layers after the model's own.
    layer = LAYER.search(name)
    if DRAFTER.match(name) or (shape.draft_layers and layer and 0 < shape.layers <= int(layer[1])):
        return "drafter"
    if ".experts." in name:
        return "experts"
    return "embedding" if EMBEDDING.search(name) else "dense"


def bytes_per_rank(groups: Iterable[Group], shape: Shape, layout: Layout) -> Counter[Part]:
    """The weights on one rank, by part. Pipeline stages count as equal, and padding and buffers are left out."""
    tied = shape.text.get("tie_word_embeddings") is True
    sizes: Counter[Part] = Counter()
    for group in groups:
        part = part_of(group.name, shape)
        unused = (part == "drafter" and not layout.drafts) or (part == "vision" and not layout.images)
        if unused or (tied and group.name == "lm_head.weight"):
            continue
        size = group.size
        if layout.float_bits and group.dtype in ("F32", "F16", "BF16"):
            size = size * layout.float_bits // bits_of(group.dtype)
        divisor = _divisor(group, shape, layout.tensor_ranks) * layout.stages
        # A tied embedding is the output layer too, which every step reads.
        sizes["dense" if tied and part == "embedding" else part] += size // divisor
    return sizes


def is_split(name: str) -> bool:
    return not (REPLICATED.search(name) or VISION.match(name))


def _divisor(group: Group, shape: Shape, ranks: int) -> int:
    if not is_split(group.name):
        return 1
    # EXL3 has a scale for each input and one for each output. Only those of the side that is cut are shared out.
    if group.name.endswith((".suh", ".svh")):
        return (
            ranks if ".slice." in group.name or group.name.endswith(".suh") == bool(BY_INPUT.search(group.name)) else 1
        )
    if len(group.shape) < 2:
        return 1
    return min(ranks, shape.kv_heads or ranks) if BY_KV_HEAD.search(group.name) else ranks


def bytes_per_step(sizes: Counter[Part], shape: Shape, rows: int) -> int:
    """Weights that one rank reads for `rows` tokens, if each chooses its experts independently."""
    missed = 1 - shape.chosen_experts / shape.experts if 0 < shape.chosen_experts <= shape.experts else 0
    return int(sizes["dense"] + sizes["experts"] * (1 - missed**rows))
