"""Cuts a model's config.json down to a few layers. Every kind of layer stays, and so does every width."""

import re
from collections.abc import Mapping
from typing import Any

from sparkgap.checkpoint.shape import Shape, positive, table
from sparkgap.deploy.rehearsal.knowledge import knowledge

Config = dict[str, Any]

COUNTS = ("num_hidden_layers", "n_layer")
# The first layers are of another kind, or every n-th is. Either way n + 1 layers have both kinds.
LEADING_OR_PERIOD = re.compile(
    r"first_k_dense_replace|num_(hash|dense)_layers|moe_layer_start_index|sliding_window_pattern"
    r"|decoder_sparse_step|\w*(layer_freq|layer_step|layer_period|layer_interval|attention_interval)"
)
LAYER_IDS = re.compile(r"\w*(layer_ids|layer_indices|_idxs|layers|layers_enum)")
NOT_BY_LAYER = re.compile("token|architectures")
MOST_DRAFT_LAYERS = 8  # A list with a value for each layer may go on for the drafter's.
GENERATED_EXPERTS = 8


def cut_down(config: Mapping[str, Any], least: int) -> Config:
    """Returns the configuration with at least `least` layers, or as it is if it has no more than it needs."""
    text, layers = table(config, "text_config") or dict(config), Shape(config).layers
    known = knowledge().cuts.get(Shape(config).model_type)
    kept = known[COUNTS[0]] if known else max(least, _layers_for_every_kind(text, layers))
    if kept >= layers:
        return dict(config)
    return _with_text(config, known or {key: _cut(key, value, layers, kept) for key, value in text.items()})


def for_generator(config: Config) -> Config:
    """Generated weights are written and copied, so they have few experts and one layer for images."""
    shape = Shape(config)
    fewer = {key: min(shape.number(key), GENERATED_EXPERTS) for key in ("n_routed_experts", "dspark_n_routed_experts")}
    vision = table(config, "vision_config")
    return _with_text(config, fewer) | ({"vision_config": vision | {COUNTS[0]: 1}} if vision else {})


def _with_text(config: Mapping[str, Any], changes: Config) -> Config:
    text = table(config, "text_config")
    return {**config, "text_config": text | changes} if text else {**config, **changes}


def _layers_for_every_kind(text: Mapping[str, Any], layers: int) -> int:
    """The shortest run of first layers in which each kind has appeared."""
    needed = [layers if text.get("num_kv_shared_layers") else 1]  # Those are the last ones, and read earlier ones.
    for key, value in text.items():
        if _is_ids(key, value):
            first_other = min(set(range(layers)) - set(value), default=0)
            needed += [len(value)] if _is_last(value, layers) else [value[0] + 1, first_other + 1]
        elif _is_by_layer(key, value, layers):
            needed += [value.index(kind) + 1 for kind in value[:layers]]
        elif LEADING_OR_PERIOD.fullmatch(key):
            needed.append(positive(value) + 1)
    return max(needed)


def _cut(key: str, value: Any, layers: int, kept: int) -> Any:
    if key in COUNTS:
        return kept
    if _is_ids(key, value):
        moved = layers - kept if _is_last(value, layers) else 0
        return [index - moved for index in value if 0 <= index - moved < kept]
    if key == "per_layer_config" and isinstance(value, dict):
        return {index: each for index, each in value.items() if not index.isdecimal() or int(index) < kept}
    return value[:kept] + value[layers:] if _is_by_layer(key, value, layers) else value


def _is_by_layer(key: str, value: Any, layers: int) -> bool:
    is_row = isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern"))
    return is_row and not NOT_BY_LAYER.search(key) and 0 <= len(value) - layers <= MOST_DRAFT_LAYERS


def _is_ids(key: str, value: Any) -> bool:
    are_numbers = isinstance(value, list) and value and all(type(each) is int for each in value)
    return bool(are_numbers and LAYER_IDS.fullmatch(key) and value == sorted(set(value)))


def _is_last(ids: list[int], layers: int) -> bool:
    """Whether they are the last layers, such as those that a drafter reads."""
    return len(ids) <= MOST_DRAFT_LAYERS and ids == list(range(layers - len(ids), layers))
