"""vLLM's Engram layer, with the rows of one step in place of a table."""

from typing import Any

import torch
from vllm.models.deepseek_v41.common.engram import Engram, ParallelEngramEmbedding

from sparkgap_vllm.engram.tables import VALUES_PER_SCALE

BF16_MANTISSA_BITS = 7


class AbsentTable(ParallelEngramEmbedding):
    """Knows which hash columns and rows are this rank's, and holds none of them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        del self.weight, self.weight_scale_inv

    def _allocate_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty(0), torch.empty(0)


class DiskEngram(Engram):
    # U8 [tokens, this rank's columns, values and scales]. `Staging` refills it before each step, at the same address.
    fetched: torch.Tensor
    # I32 [tokens, all columns]: the rows that the model asked for, which `Staging` compares with those that it fetched.
    asked: torch.Tensor

    def _create_embedding(self, layout: Any, layer_hash_index: int) -> AbsentTable:
        column_sizes = tuple(size for order in layout.primes[layer_hash_index] for size in order)
        return AbsentTable(layout.num_embeddings[layer_hash_index], layout.head_dim, column_sizes)

    def prepare_embeddings(self, hash_ids: torch.Tensor) -> None:
        """Only GPU work on fixed addresses, so a CUDA graph may replay it."""
        tokens, width = len(hash_ids), self.embed_tokens.dim
        self.asked[:tokens].copy_(hash_ids)
        values = self.fetched[:tokens, :, :width].view(torch.float8_e4m3fn).to(torch.bfloat16)
        # A scale's byte is the exponent field of its power of two.
        scales = (self.fetched[:tokens, :, width:].to(torch.int16) << BF16_MANTISSA_BITS).view(torch.bfloat16)
        blocks = (*scales.shape, VALUES_PER_SCALE)
        torch.mul(values.view(blocks), scales[..., None], out=self.staged_rows[:tokens].view(blocks))
