"""Moves blocks between the GPU's KV cache and a store, beside the model's steps."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from sparkgap_vllm.disk_cache.store import Store

READERS = 4
READ_BLOCKS = 32  # by one reader at a time
WAITING_SAVES = 4  # Each holds a step's blocks on the GPU. The next step waits for a disk that is further behind.

log = logging.getLogger("vllm.sparkgap")  # vLLM shows only the loggers under its own name.


class Transfer(NamedTuple):
    slot: int
    key: bytes
    block: int  # in the KV cache


class Copier:
    """One thread does all that it is asked in order, so a load finds exactly what was saved before it."""

    def __init__(self, store: Store, blocks: torch.Tensor) -> None:
        """`blocks` is the KV cache, as a row of bytes for each block."""
        self._store, self._blocks = store, blocks
        self._queue, self._readers = ThreadPoolExecutor(1, "sparkgap-kv"), ThreadPoolExecutor(READERS, "sparkgap-kv")
        self._stream = torch.cuda.Stream(blocks.device) if blocks.is_cuda else None  # type: ignore[no-untyped-call]
        self._saves: deque[Future[None]] = deque()
        self._is_failing = False

    def save(self, transfers: Sequence[Transfer]) -> None:
        """Takes the blocks as the work queued on the current stream leaves them. They may be reused at once."""
        while self._saves and (self._saves[0].done() or len(self._saves) >= WAITING_SAVES):
            self._saves.popleft().result()
        copies = torch.stack([self._blocks[transfer.block] for transfer in transfers])
        self._saves.append(self._queue.submit(self._write, transfers, copies, self._mark()))

    def load(self, transfers: Sequence[Transfer]) -> Future[bool]:
        """Fills the blocks once the work queued on the current stream is over. The result says whether all arrived."""
        return self._queue.submit(self._read_all, transfers, self._mark())

    def clear(self) -> None:
        self._queue.submit(self._store.clear).result()

    def close(self) -> None:
        """Waits for what is being saved."""
        self._queue.shutdown()
        self._readers.shutdown()

    def _write(self, transfers: Sequence[Transfer], copies: torch.Tensor, wait_for_step: Callable[[], None]) -> None:
        wait_for_step()
        with self._beside():
            blocks = copies.cpu().numpy()
        try:
            self._store.write([transfer[:2] for transfer in transfers], blocks)
        except OSError as error:
            if not self._is_failing:
                log.warning("sparkgap: the KV cache is not saved to %s: %s.", self._store.folder, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False

    def _read_all(self, transfers: Sequence[Transfer], wait_for_step: Callable[[], None]) -> bool:
        wait_for_step()
        batches = (transfers[first : first + READ_BLOCKS] for first in range(0, len(transfers), READ_BLOCKS))
        # All must end, even after a failure: the blocks are about to be given to another request.
        reads, _ = wait([self._readers.submit(self._read, batch) for batch in batches])
        try:
            for read in reads:
                read.result()
        except OSError as error:
            log.warning("sparkgap: a prompt is computed again. In %s: %s.", self._store.folder, error.strerror)
            return False
        return True

    def _read(self, transfers: Sequence[Transfer]) -> None:
        with torch.inference_mode(), self._beside():
            for row, block in self._store.read([transfer[:2] for transfer in transfers]):
                self._blocks[transfers[row].block].copy_(torch.from_numpy(block))

    def _mark(self) -> Callable[[], None]:
        """A function that sleeps until the current stream has done what it has now."""
        if self._stream is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def _beside(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
