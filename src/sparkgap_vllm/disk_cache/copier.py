"""Moves blocks between the GPU's KV cache and a store, beside the model's steps."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from sparkgap_vllm.disk_cache.store import Store

READERS = 4
READ_BLOCKS = 32  # by one reader at a time
WAITING_SAVES = 4  # Each holds a step's blocks on the GPU.
SAVE_WAIT_S = 2  # for a disk that is further behind. Then blocks go unsaved, and no step waits, until it catches up.
# A load is given up after the time of two long steps, and of its bytes at a fortieth of an NVMe drive's speed.
LOAD_WAIT_S, SLOWEST_BYTES_A_S = 15, 50e6

log = logging.getLogger("vllm.sparkgap")  # vLLM shows only the loggers under its own name.


class Transfer(NamedTuple):
    slot: int
    key: bytes
    block: int  # in the KV cache


class Load:
    """Once its outcome is told, the blocks may go to another request. So nothing is written to them after that."""

    def __init__(self, folder: Path, limit_s: float) -> None:
        self.outcome, self.writing, self._folder = Future[bool](), threading.Lock(), folder
        self._timer = threading.Timer(limit_s, self.end, [f"The disk took more than {limit_s:.0f} s"])
        self._timer.daemon = True
        self._timer.start()

    def end(self, failure: BaseException | str | None = None) -> None:
        """The first call counts."""
        self._timer.cancel()
        with self.writing:
            if self.outcome.done():
                return
            if isinstance(failure, BaseException):
                return self.outcome.set_exception(failure)
            if failure:
                log.warning("sparkgap: a prompt is computed again. In %s: %s.", self._folder, failure)
            self.outcome.set_result(not failure)


class Copier:
    """One thread does all that it is asked in order, so a load finds exactly what was saved before it."""

    def __init__(self, store: Store, blocks: torch.Tensor) -> None:
        """`blocks` is the KV cache, as a row of bytes for each block."""
        self._store, self._blocks = store, blocks
        self._queue, self._readers = ThreadPoolExecutor(1, "sparkgap-kv"), ThreadPoolExecutor(READERS, "sparkgap-kv")
        self._stream = torch.cuda.Stream(blocks.device) if blocks.is_cuda else None  # type: ignore[no-untyped-call]
        self._saves: deque[Future[None]] = deque()
        self._is_failing = self._is_behind = False

    def save(self, transfers: Sequence[Transfer]) -> None:
        """Takes the blocks as the work queued on the current stream leaves them. They may be reused at once."""
        if len(self._saves) == WAITING_SAVES and not self._is_behind and not wait([self._saves[0]], SAVE_WAIT_S).done:
            log.warning("sparkgap: the KV cache is not saved until %s catches up.", self._store.folder)
        while self._saves and self._saves[0].done():
            self._saves.popleft().result()
        self._is_behind = len(self._saves) == WAITING_SAVES
        if self._is_behind:
            return
        copies = torch.stack([self._blocks[transfer.block] for transfer in transfers])
        self._saves.append(self._queue.submit(self._write, transfers, copies, self._mark()))

    def load(self, transfers: Sequence[Transfer]) -> Future[bool]:
        """Fills the blocks after the work queued on the current stream. The result says whether all came in time."""
        load = Load(self._store.folder, LOAD_WAIT_S + len(transfers) * self._blocks.shape[1] / SLOWEST_BYTES_A_S)
        work = self._queue.submit(self._read_all, load, transfers, self._mark())
        work.add_done_callback(lambda work: load.end(work.exception()))
        return load.outcome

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

    def _read_all(self, load: Load, transfers: Sequence[Transfer], wait_for_step: Callable[[], None]) -> None:
        wait_for_step()
        batches = (transfers[first : first + READ_BLOCKS] for first in range(0, len(transfers), READ_BLOCKS))
        list(self._readers.map(partial(self._read, load), batches))

    def _read(self, load: Load, transfers: Sequence[Transfer]) -> None:
        if load.outcome.done():
            return
        try:
            found = list(self._store.read([transfer[:2] for transfer in transfers]))
        except OSError as error:
            return load.end(error.strerror or repr(error))
        with load.writing, torch.inference_mode(), self._beside():
            for row, block in () if load.outcome.done() else found:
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
