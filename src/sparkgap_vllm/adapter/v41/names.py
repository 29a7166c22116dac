"""How a checkpoint of DeepSeek-V4.1 names the matrices of vLLM's layers, and the rank counts that suit it."""

import re
from typing import Any

from sparkgap_vllm.checkpoint.pack import Pack
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import format

FUSED = {"fused_wqa_wkv": ("wq_a", "wkv"), "gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def matrices_of(prefix: str, pack: Pack, config: Any) -> list[str]:
    """For the dense layer `prefix`, in the order of their outputs."""
    path, _, leaf = _stored_path(prefix, config).rpartition(".")
    if leaf == "lm_head":
        return ["head"]
    if leaf == "main_proj":
        return ["mtp.0.main_proj"]
    if leaf == "context_wkv_proj":
        return [f"mtp.{stage}.attn.wkv" for stage in range(config.num_nextn_predict_layers)]
    if leaf == "wo_a" and not pack.is_plain(f"{path}.wo_a"):
        return [f"{path}.wo_a.slice.{group}" for group in range(config.o_groups)]
    return [f"{path}.{part}" for part in FUSED.get(leaf, (leaf,))]


def experts_of(prefix: str, count: int, config: Any) -> list[list[str]]:
    path = _stored_path(prefix, config)
    return [[f"{path}.{expert}.{part}" for part in ("w1", "w3", "w2")] for expert in range(count)]


def check_ranks(pack: Pack, config: Any, ranks: int) -> None:
    """Refuses before anything is built, with the counts that share all of the pack's matrices in whole blocks."""
    cuts = {
        r"experts\.(\d+\.)?w1": ("an expert's width", config.moe_intermediate_size),
        r"^head": ("the vocabulary", config.vocab_size),
        r"attn\.wq_b": ("the query heads' channels", config.num_attention_heads * config.head_dim),
        r"attn\.wo_b": ("the output groups' channels", config.o_groups * config.o_lora_rank),
        r"engram\.wkv": ("Engram's keys and value", (config.hc_mult + 1) * config.hidden_size),
    }
    names = "\n".join(pack.exl3_matrices())
    widths = dict(cut for pattern, cut in cuts.items() if re.search(rf"{pattern}$", names, re.MULTILINE))
    try:
        format.check_ranks(widths, ranks, wholes={"the output groups": config.o_groups})
    except ValueError as error:
        raise Refusal(error) from None


def _stored_path(prefix: str, config: Any) -> str:
    """vLLM numbers the drafter's layers on from the model's."""

    def layer_name(found: re.Match[str]) -> str:
        stage = int(found[1]) - config.num_hidden_layers
        return f"layers.{found[1]}" if stage < 0 else f"mtp.{stage}"

    return re.sub(r"^.*\blayers\.(\d+)", layer_name, prefix)
