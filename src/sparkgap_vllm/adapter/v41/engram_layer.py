"""vLLM's Engram layer, with the rows of one step in place of a table."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.models.deepseek_v41.common.engram import Engram, ParallelEngramEmbedding

from sparkgap_vllm.engram.tables import share_of

if TYPE_CHECKING:
    from sparkgap_vllm.adapter.v41.staging import Staging


class AbsentTable(ParallelEngramEmbedding):
    """Knows how many hash columns are this rank's, and holds none of them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        del self.weight, self.weight_scale_inv

    def _allocate_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty(0), torch.empty(0)


class DiskEngram(Engram):
    """Its methods only queue work on the GPU, so a CUDA graph may replay them."""

    staging: "Staging"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._prefetch_stream = self._prefetch_done = None  # With these vLLM may use the rows without `_ready_rows`.
        table = self.embed_tokens
        self.share = share_of(table.head_start // table.part_n_hash_cols, table.tp_size)

    def _create_embedding(self, layout: Any, layer_hash_index: int) -> AbsentTable:
        column_sizes = tuple(size for order in layout.primes[layer_hash_index] for size in order)
        return AbsentTable(layout.num_embeddings[layer_hash_index], layout.head_dim, column_sizes)

    def _init_staging(self, max_tokens: int, head_dim: int) -> None:
        """The rows take memory only while their layer runs."""
        super()._init_staging(0, head_dim)
        self.max_tokens = max_tokens

    def prepare_embeddings(self, hash_ids: torch.Tensor) -> None:
        """vLLM calls this for every table, before the first layer."""
        self.staging.ask(self.layer_hash_index, hash_ids[:, self.share])

    def _ready_rows(self, num_tokens: int) -> torch.Tensor:
        """vLLM calls this in the table's own layer."""
        rows: torch.Tensor = self.staged_rows.new_empty(num_tokens, *self.staged_rows.shape[1:])
        self.staging.receive(self.layer_hash_index, rows)
        return rows

    def embed(self, hash_ids: torch.Tensor) -> torch.Tensor:
        """vLLM gathers the ranks' columns one rank after another, and ours were dealt in turn."""
        gathered: torch.Tensor = super().embed(hash_ids)
        return gathered.reshape(len(gathered), self.share.step, -1, gathered.shape[2]).transpose(1, 2).flatten(1, 2)
