"""Brings a step's Engram rows from the disk to the GPU: beside the step, or else before it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.common.mm_preprocess import image_sentinel_mask
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.adapter.options import Options
from sparkgap_vllm.engram import mailbox
from sparkgap_vllm.engram.hashing import Hash
from sparkgap_vllm.engram.read_ahead import ReadAhead
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.engram.tables import RepackedTable, Table, columns_of, decode
from sparkgap_vllm.errors import Refusal

NO_ROWS = np.empty((0, 0, 0), np.int32)


def attach(backbone: Any, tables: Sequence[Table | RepackedTable], options: Options) -> "Staging":
    """Gives the model's Engram layers their rows from these tables."""
    layers, state = [backbone.layers[table.layer].engram for table in tables], backbone.engram_hash
    hash = Hash(
        state.token_map.cpu().numpy(), state.pad_id, state.multipliers.cpu().numpy(), state.primes.cpu().numpy()
    )
    share, tokens, device = layers[0].share, layers[0].max_tokens, layers[0].staged_rows.device
    columns = [columns_of(table, hash.primes[index].ravel().tolist(), share) for index, table in enumerate(tables)]
    reader = Reader(columns, tokens, options.engram_cache_mib, options.engram_threads)
    ahead = ReadAhead(reader, hash, share, tokens, image_sentinel_mask)
    staging: Staging
    if options.engram_overlap and mailbox.is_supported(reader, device):
        staging = BesideStep(reader, ahead, mailbox.Mailboxes(reader, tokens, device))
    else:
        staging = BeforeStep(reader, ahead, state, share, tokens, device)
    for layer in layers:
        layer.staging = staging
    log.info(
        "sparkgap: Engram rows are read from %s, %s each step, with %s a row and a cache of %d MiB.",
        columns[0][0].parts[0].file.path.parent,
        "beside" if isinstance(staging, BesideStep) else "before",
        "one read" if isinstance(tables[0], RepackedTable) else "two reads",
        reader.cache_bytes // 2**20,
    )
    if not reader.is_direct:
        log.warning("sparkgap: that filesystem has no direct I/O, so Engram will be slow. Use a local disk.")
    return staging


class Staging(ABC):
    def __init__(self, reader: Reader, ahead: ReadAhead) -> None:
        self.reader, self.ahead = reader, ahead

    def read_ahead(self, batch: Any) -> None:
        if batch.has_prefill:
            firsts, counts = batch.num_computed_prefill_tokens_np.tolist(), batch.num_scheduled_tokens.tolist()
            prefilling = np.flatnonzero(batch.is_prefilling_np[: batch.num_reqs])
            self.ahead.step({batch.req_ids[n]: range(firsts[n], firsts[n] + counts[n]) for n in prefilling})

    def counters(self) -> dict[str, int]:
        return self.reader.counters()

    @abstractmethod
    def before_step(self, batch: Any, lookback: torch.Tensor) -> None: ...

    @abstractmethod
    def before_capture(self) -> None:
        """The model is about to run with no `before_step`, for a CUDA graph's capture."""

    @abstractmethod
    def ask(self, table: int, hashes: torch.Tensor) -> None:
        """Takes the rows that the model wants, as I32 [tokens, this rank's columns] on the GPU."""

    @abstractmethod
    def receive(self, table: int, out: torch.Tensor) -> None:
        """Writes those rows to `out`, as BF16 [tokens, this rank's columns, values]."""


class BesideStep(Staging):
    """The model's own hashes go to a thread of the host, and the GPU works on until it needs the rows.

    Python never waits, so vLLM prepares each step while the GPU is busy with the last.
    """

    def __init__(self, reader: Reader, ahead: ReadAhead, mailboxes: mailbox.Mailboxes) -> None:
        super().__init__(reader, ahead)
        self.mailboxes = mailboxes

    def counters(self) -> dict[str, int]:
        return super().counters() | {"gpu_waited_ns": sum(self.mailboxes.waited_ns())}

    def before_step(self, batch: Any, lookback: torch.Tensor) -> None:
        self.reader.check()
        self.mailboxes.wake()

    def before_capture(self) -> None:
        self.mailboxes.wake()

    def ask(self, table: int, hashes: torch.Tensor) -> None:
        # A graph's padding and masked drafts need no rows. vLLM keeps that mask current only under this variable.
        self.mailboxes.ask(table, hashes, get_forward_context().is_padding if envs.VLLM_MOE_SKIP_PADDING else None)

    def receive(self, table: int, out: torch.Tensor) -> None:
        self.mailboxes.receive(table, out)


class BeforeStep(Staging):
    """The host hashes a step's tokens on the GPU, waits for that, and reads the rows while the GPU is idle."""

    def __init__(
        self, reader: Reader, ahead: ReadAhead, hash: Any, share: slice, tokens: int, device: torch.device
    ) -> None:
        super().__init__(reader, ahead)
        self._hash, self._share = hash, share
        tables, columns = reader.shape
        self._on_device = torch.zeros(tables, tokens, columns, reader.row_bytes, dtype=torch.uint8, device=device)
        self._on_host = torch.empty_like(self._on_device, device="cpu", pin_memory=device.type == "cuda")
        self._asked = torch.zeros(tokens, tables, columns, dtype=torch.int32, device=device)
        self._asked_on_host = torch.empty_like(self._asked, device="cpu", pin_memory=device.type == "cuda")
        self._last_rows = NO_ROWS

    def before_step(self, batch: Any, lookback: torch.Tensor) -> None:
        """Also stops the engine if the last step's rows were not the model's: the hash's arguments are our guess.

        Rows past the batch's tokens keep their old values: they are a graph's padding.
        """
        last = len(self._last_rows)
        asked = self._asked_on_host[:last].copy_(self._asked[:last], non_blocking=True)
        # This waits for the stream, so that copy and the last step's out of `_on_host` are over.
        rows = self._rows(batch, lookback)
        for table, fetched in enumerate(self._on_host[:, : len(rows)]):
            self.reader.read(table, rows[:, table], fetched.numpy())
            self._on_device[table, : len(rows)].copy_(fetched, non_blocking=True)
        if last and not np.array_equal(asked.numpy(), self._last_rows):
            raise Refusal(f"the model asked for other Engram rows than the plugin read for it. {contract.FIX}")
        # vLLM's dummy steps have no prompts, and the model may not hash their tokens.
        self._last_rows = rows if batch.prefill_len_np.any() else NO_ROWS

    def before_capture(self) -> None:
        self._last_rows = NO_ROWS

    def ask(self, table: int, hashes: torch.Tensor) -> None:
        self._asked[: len(hashes), table].copy_(hashes)

    def receive(self, table: int, out: torch.Tensor) -> None:
        decode(self._on_device[table, : len(out)], out)

    def _rows(self, batch: Any, lookback: torch.Tensor) -> NDArray[np.int32]:
        """vLLM's own hash, on the GPU: sampled and drafted tokens are known only there."""
        ids, positions = batch.input_ids[: batch.num_tokens], batch.positions[: batch.num_tokens]
        starts = batch.query_start_loc[: batch.num_reqs + 1]
        hashes = self._hash(ids, positions, starts, image_sentinel_mask(ids), lookback, image_sentinel_mask(lookback))
        with gpu_sync_allowed():
            rows: NDArray[np.int32] = hashes.cpu().numpy()
        return rows[:, :, self._share]
