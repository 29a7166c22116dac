"""A model's dimensions, whatever its configuration calls them. One that is absent or absurd is 0."""

from collections.abc import Mapping
from typing import Any


def merged(base: Mapping[str, Any], over: Mapping[str, Any], depth: int = 16) -> dict[str, Any]:
    both = {key for key in base.keys() & over.keys() if isinstance(base[key], dict) and isinstance(over[key], dict)}
    return {**base, **over, **{key: merged(base[key], over[key], depth - 1) for key in both if depth}}


def table(source: Mapping[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := source.get(key), dict) else {}


def positive(value: object) -> int:
    return value if type(value) is int and 0 < value < 2**40 else 0


class Shape:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.model_type = str(config.get("model_type", ""))
        self.is_v41 = self.model_type == "deepseek_v41"
        self.text = {**config, **table(config, "text_config")}
        self.quantization = str(table(self.text, "quantization_config").get("quant_method", ""))
        self.layers = self.number("num_hidden_layers", "n_layer")
        self.heads = self.number("num_attention_heads", "n_head")
        self.kv_heads = self.number("num_key_value_heads") or self.heads
        self.head_size = self.number("head_dim") or self.number("hidden_size", "n_embd") // (self.heads or 1)
        self.experts = self.number("n_routed_experts", "num_experts", "num_local_experts")
        self.chosen_experts = self.number("num_experts_per_tok", "top_k_experts")
        self.draft_layers = self.number("num_nextn_predict_layers", "mtp_num_hidden_layers")
        self.draft_block = self.number("dspark_block_size")
        self.sees_images = bool(self.number("vision_n_layers") or table(config, "vision_config"))

    def number(self, *keys: str) -> int:
        return next(filter(None, (positive(self.text.get(key)) for key in keys)), 0)

    @property
    def context(self) -> int:
        """The longest context that any engine would derive from the configuration. A longer one is surely too long."""
        positions = self.number("max_position_embeddings", "n_positions")
        rope = table(self.text, "rope_parameters") | table(self.text, "rope_scaling")
        unscaled = positions
        for each in (rope, *(table(rope, kind) for kind in rope)):  # There may be one for each kind of layer.
            factor = each.get("factor")
            if isinstance(factor, int | float) and 1 < factor < 2**20:
                original = positive(each.get("original_max_position_embeddings")) or unscaled
                positions = max(positions, int(original * factor))
        return positions and max(positions, self.number("model_max_length"), self.number("max_sequence_length"))
