"""Brings a step's Engram rows from the disk to the GPU, before the step and outside its CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.models.deepseek_v41.common.mm_preprocess import image_sentinel_mask
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from sparkgap_vllm.adapter import log
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.engram.tables import Table


class Staging:
    def __init__(self, backbone: Any, tables: Sequence[Table]) -> None:
        layers = [backbone.layers[table.layer].engram for table in tables]
        shares = [layer.embed_tokens for layer in layers]
        self.reader = Reader(tables, [range(share.vocab_start_idx, share.vocab_end_idx) for share in shares])
        self._hash = backbone.engram_hash
        (tokens, columns, _), device = layers[0].staged_rows.shape, layers[0].staged_rows.device
        self._columns = slice(shares[0].head_start, shares[0].head_start + columns)
        shape = (tokens, len(tables), columns, self.reader.row_bytes)
        self._on_host = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._on_device = torch.zeros(shape, dtype=torch.uint8, device=device)
        for index, layer in enumerate(layers):
            layer.fetched = self._on_device[:, index]
        log.info("sparkgap: Engram rows are read from %s.", tables[0].values.file.path.parent)
        if self.reader.cached_files:
            log.warning("sparkgap: that filesystem has no direct I/O, so Engram will be slow. Use a local disk.")

    def stage(self, batch: Any, requests: Any, lookback: torch.Tensor) -> None:
        """Rows past the batch's tokens keep their old values: they are a graph's padding."""
        tokens = batch.num_tokens
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        on_host, on_device = self._on_host[:tokens], self._on_device[:tokens]
        fetched = on_host.numpy()
        # This waits for the stream, so the last step's copy out of `_on_host` is over too. From here the GPU is idle.
        rows = self._rows(batch.input_ids[:tokens], batch.positions[:tokens], starts, lookback)
        self.reader.read(rows, fetched)
        on_device.copy_(on_host, non_blocking=True)
        if batch.has_prefill:
            self._expect_next_chunks(batch, requests, lookback)

    def _expect_next_chunks(self, batch: Any, requests: Any, lookback: torch.Tensor) -> None:
        """Lets the disk work on a prompt's next chunk, guessed to be as long as this one, while the GPU works."""
        chunks = []
        for request in np.flatnonzero(batch.is_prefilling_np[: batch.num_reqs]):
            length = batch.num_scheduled_tokens[request]
            first = batch.num_computed_prefill_tokens_np[request] + length
            if (end := min(first + length, batch.prefill_len_np[request])) > first:
                # Hashed as a sequence of its own, which begins with the tokens that its n-grams reach back to.
                history = min(lookback.shape[1], first)
                ids = requests.all_token_ids.gpu[batch.idx_mapping_np[request], first - history : end].clone()
                positions = torch.arange(len(ids), device=ids.device)
                starts = len(ids) * torch.arange(2, dtype=torch.int32, device=ids.device)
                chunks.append(self._rows(ids, positions, starts, lookback)[history:])
        if chunks:
            self.reader.expect(np.concatenate(chunks))

    def _rows(
        self, ids: torch.Tensor, positions: torch.Tensor, starts: torch.Tensor, lookback: torch.Tensor
    ) -> NDArray[np.int32]:
        """vLLM's own hash, on the GPU: sampled and drafted tokens are known only there."""
        hashes = self._hash(ids, positions, starts, image_sentinel_mask(ids), lookback, image_sentinel_mask(lookback))
        with gpu_sync_allowed():
            rows: NDArray[np.int32] = hashes.cpu().numpy()
        return rows[:, :, self._columns]
