"""Brings a step's Engram rows from the disk to the GPU, before the step and outside its CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.models.deepseek_v41.common.mm_preprocess import image_sentinel_mask
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.engram.tables import Table
from sparkgap_vllm.errors import Refusal

NO_ROWS = np.empty((0, 0, 0), np.int32)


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
        self._asked = torch.zeros(tokens, len(tables), shares[0].n_hash_cols, dtype=torch.int32, device=device)
        self._asked_on_host = torch.empty_like(self._asked, device="cpu", pin_memory=device.type == "cuda")
        self._last_rows = NO_ROWS
        for index, layer in enumerate(layers):
            layer.fetched, layer.asked = self._on_device[:, index], self._asked[:, index]
        log.info("sparkgap: Engram rows are read from %s.", tables[0].values.file.path.parent)
        if self.reader.cached_files:
            log.warning("sparkgap: that filesystem has no direct I/O, so Engram will be slow. Use a local disk.")

    def stage(self, batch: Any, requests: Any, lookback: torch.Tensor) -> None:
        """Also stops the engine if the last step's rows were not the model's: the hash's arguments are our guess.

        Rows past the batch's tokens keep their old values: they are a graph's padding.
        """
        tokens = batch.num_tokens
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        on_host, on_device = self._on_host[:tokens], self._on_device[:tokens]
        fetched = on_host.numpy()
        last = len(self._last_rows)
        asked = self._asked_on_host[:last].copy_(self._asked[:last], non_blocking=True)
        # This waits for the stream, so that copy and the last step's out of `_on_host` are over. Then the GPU is idle.
        rows = self._rows(batch.input_ids[:tokens], batch.positions[:tokens], starts, lookback)
        self.reader.read(rows, fetched)
        on_device.copy_(on_host, non_blocking=True)
        if last and not np.array_equal(asked.numpy()[:, :, self._columns], self._last_rows):
            raise Refusal(f"the model asked for other Engram rows than the plugin read for it. {contract.FIX}")
        # vLLM's dummy steps have no prompts, and the model may not hash their tokens.
        self._last_rows = rows if batch.prefill_len_np.any() else NO_ROWS
        if batch.has_prefill:
            self._expect_next_chunks(batch, requests, lookback)

    def forget_last_step(self) -> None:
        self._last_rows = NO_ROWS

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
