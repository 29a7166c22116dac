"""Finds each Engram layer's table among a folder's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal

VALUES_PER_SCALE = 32


@dataclass(frozen=True)
class Table:
    """A row is FP8 values in one tensor, and in another a power of two for each 32 of them."""

    layer: int
    values: Stored
    scales: Stored

    @property
    def tensors(self) -> dict[str, Stored]:
        return dict(zip(_names(self.layer), (self.values, self.scales), strict=True))


def is_table(name: str) -> bool:
    return ".engram.embed." in name


def find(tensors: Mapping[str, Stored], folder: Path, config: Any) -> list[Table]:
    heights = zip(getattr(config, "engram_layer_ids", ()), getattr(config, "engram_num_embeddings", ()), strict=True)
    return [_table(tensors, folder, layer, rows, config.engram_head_dim) for layer, rows in heights]


def _names(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.engram.embed.weight", f"layers.{layer}.engram.embed.scale"


def _table(tensors: Mapping[str, Stored], folder: Path, layer: int, rows: int, width: int) -> Table:
    fix = (
        "Name a local folder with the last two shards of the original model, of the same release: "
        """--model-loader-extra-config '{"engram": "/folder"}'."""
    )
    forms = (torch.float8_e4m3fn, (rows, width)), (torch.float8_e8m0fnu, (rows, width // VALUES_PER_SCALE))
    for name, (dtype, shape) in zip(_names(layer), forms, strict=True):
        if (tensor := tensors.get(name)) is None:
            raise Refusal(f"{folder} lacks the Engram table {name}. {fix}")
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise Refusal(f"{name} in {folder} is {tensor.dtype} {tensor.shape}, not {dtype} {shape}. {fix}")
    return Table(layer, *(tensors[name] for name in _names(layer)))
