"""Keeps the disk busy while a checkpoint loads. Direct reads get no read-ahead from the kernel."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

READERS = 8
AHEAD_BYTES = 256 * 2**20

T = TypeVar("T")


def read_ahead(reads: Iterable[tuple[int, Callable[[], T]]]) -> Generator[T, None, None]:
    """Runs several reads at once, and gives their results in order. Each comes with its size in bytes."""
    pending: deque[tuple[int, Future[T]]] = deque()
    held = 0
    with ThreadPoolExecutor(READERS, "sparkgap-load") as pool:
        for size, read in reads:
            while pending and held + size > AHEAD_BYTES:
                held -= pending[0][0]
                yield pending.popleft()[1].result()
            pending.append((size, pool.submit(read)))
            held += size
        while pending:
            yield pending.popleft()[1].result()
