"""Looks up the cache's slots of the keys that an indexer chose once, for all the layers that attend to them."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from vllm.models.deepseek_v41.common.ops import compute_global_topk_indices_and_lens


class SelectedKeys:
    """vLLM repeats the look-up in each layer, and only every fourth or sixth has an indexer."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, ...], Any] = {}

    def shared_with(self, attn: Any) -> AbstractContextManager[object]:
        """Surrounds a layer's attention. Every layer of the step must come through here, in order."""
        if attn.indexer is not None or attn.compressor is not None:
            self._found.clear()
        if not attn.compress_ratio:
            return nullcontext()
        module = sys.modules[attn._forward_decode.__module__]  # Each GPU's attention imports the function for itself.
        return patch.object(module, compute_global_topk_indices_and_lens.__name__, self._look_up)

    def _look_up(
        self,
        chosen: torch.Tensor,
        requests: torch.Tensor,
        blocks: torch.Tensor,
        block_size: int,
        is_valid: torch.Tensor,
    ) -> Any:
        """A step's prompts and its streams may be looked up apart."""
        if (key := (chosen.data_ptr(), len(chosen), blocks.data_ptr(), block_size)) not in self._found:
            self._found[key] = compute_global_topk_indices_and_lens(chosen, requests, blocks, block_size, is_valid)
        return self._found[key]
