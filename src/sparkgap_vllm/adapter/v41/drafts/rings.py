"""Keeps the compressors' rings for wide steps outside the KV cache.

A compressor pools tokens in pairs. Any row of a step may be the last one accepted, so a request has a ring with all of
them. vLLM makes each ring one block of the cache, and all blocks as large as the largest: rings for 31 drafts would
take the cache of a million tokens to twice its size. Here they take 2 MB, and are found by the request's slot.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.models.deepseek_v41.compressor import DeepseekCompressor

VLLM_RING_ROWS = 8  # without copy drafts


class Ring(torch.nn.Module):
    """What a compressor reads of its `state_cache`."""

    def __init__(self, prefix: str, kv_cache: torch.Tensor) -> None:
        super().__init__()
        self.prefix, self.kv_cache = prefix, kv_cache


class Rings:
    def __init__(self, model: torch.nn.Module, rows: int, slots: int, device: torch.device) -> None:
        self._layers: set[str] = set()
        compressors: list[Any] = [module for module in model.modules() if isinstance(module, DeepseekCompressor)]
        for compressor in compressors:
            if stock := compressor.state_cache:
                rings = torch.zeros(1 + slots, rows, stock.state_dim, dtype=stock.dtype, device=device)  # 0 is no ring
                compressor.state_cache = Ring(stock.prefix, rings)
                # vLLM's layer stays, for its metadata. Its blocks are never used, and keep their usual bytes.
                stock.block_size, stock.state_dim = rows, stock.state_dim * VLLM_RING_ROWS // rows
                self._layers.add(stock.prefix)

    def assign(self, slots: torch.Tensor, block_tables: Sequence[torch.Tensor], groups: Sequence[Any]) -> None:
        """Puts the streams' rings in the place of vLLM's blocks, in one step's tables."""
        for table, group in zip(block_tables, groups, strict=True):
            if group.layer_names and group.layer_names[0] in self._layers:
                torch.add(slots, 1, out=table[: len(slots), 0])
