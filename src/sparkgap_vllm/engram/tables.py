"""Finds each Engram layer's table: in the model's own shards, or in a folder that `sparkgap prepare` has repacked.

A table is its hash columns, one after another. Each is as high as its prime.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sparkgap_vllm.checkpoint.shards import Stored, tensors_in
from sparkgap_vllm.errors import Refusal

VALUES_PER_SCALE = 32
BF16_MANTISSA_BITS = 7
REPACKED, REPACKED_FORMAT = "engram.json", 1  # as the launcher's node/repack.py writes them


@dataclass(frozen=True)
class Column:
    """Rows of a table, and where they lie. A row takes one read for each part."""

    rows: range
    parts: tuple[Stored, ...]


@dataclass(frozen=True)
class Table:
    """A row is FP8 values in one tensor, and in another a power of two for each 32 of them."""

    layer: int
    values: Stored
    scales: Stored

    @property
    def tensors(self) -> dict[str, Stored]:
        return dict(zip(_names(self.layer), (self.values, self.scales), strict=True))

    def column(self, rows: range) -> Column:
        return Column(rows, tuple(part.rows(slice(rows.start, rows.stop)) for part in (self.values, self.scales)))


@dataclass(frozen=True)
class RepackedTable:
    """Some of a table's columns, each a tensor in which a row's scales follow its values."""

    layer: int
    row_bytes: int
    folder: Path
    stored: Mapping[str, Stored]

    def column(self, rows: range) -> Column:
        tensor = self.stored.get(f"layers.{self.layer}.engram.embed.from_row.{rows.start}")
        if not tensor or (tensor.dtype, tensor.shape) != (torch.uint8, (len(rows), self.row_bytes)):
            raise Refusal(
                f"{self.folder} lacks rows {rows.start:,} to {rows.stop:,} of layer {self.layer}'s Engram table. It "
                "was repacked for another rank, rank count or model. Repack it again, or name the original shards."
            )
        return Column(rows, (tensor,))


def is_table(name: str) -> bool:
    return ".engram.embed." in name


def is_repacked(folder: Path) -> bool:
    return (folder / REPACKED).exists()


def find(tensors: Mapping[str, Stored], folder: Path, config: Any) -> list[Table]:
    heights = zip(getattr(config, "engram_layer_ids", ()), getattr(config, "engram_num_embeddings", ()), strict=True)
    return [_table(tensors, folder, layer, rows, config.engram_head_dim) for layer, rows in heights]


def find_repacked(folder: Path, config: Any) -> list[RepackedTable]:
    try:
        version = json.loads((folder / REPACKED).read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        version = None
    if version != REPACKED_FORMAT:
        raise Refusal(f"{folder / REPACKED} is damaged, or from a later sparkgap. Name the original shards instead.")
    stored, row_bytes = tensors_in(folder), config.engram_head_dim + config.engram_head_dim // VALUES_PER_SCALE
    return [RepackedTable(layer, row_bytes, folder, stored) for layer in config.engram_layer_ids]


def share_of(rank: int, ranks: int) -> slice:
    """A rank's columns. They are dealt in turn, so that the ranks share the long n-grams, which repeat least."""
    return slice(rank, None, ranks)


def columns_of(table: Table | RepackedTable, heights: Sequence[int], share: slice) -> list[Column]:
    """`heights` has those of all the table's columns."""
    bounds = list(itertools.pairwise(itertools.accumulate(heights, initial=0)))
    return [table.column(range(first, stop)) for first, stop in bounds[share]]


def decode(fetched: torch.Tensor, out: torch.Tensor) -> None:
    """From U8 [..., values and then scales] to BF16 [..., values]."""
    width = out.shape[-1]
    values = fetched[..., :width].view(torch.float8_e4m3fn).to(torch.bfloat16)
    # A scale's byte is the exponent field of its power of two.
    scales = (fetched[..., width:].to(torch.int16) << BF16_MANTISSA_BITS).view(torch.bfloat16)
    blocks = (*scales.shape, VALUES_PER_SCALE)
    torch.mul(values.view(blocks), scales[..., None], out=out.view(blocks))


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
