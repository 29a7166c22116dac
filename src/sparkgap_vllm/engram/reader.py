"""Reads rows of the Engram tables through a cache. Its memory is fixed, whatever the tables' size.

The work is done in `native/reader.h`, whose structs these mirror.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.checkpoint.direct import Bytes
from sparkgap_vllm.engram.library import library
from sparkgap_vllm.engram.tables import Column
from sparkgap_vllm.errors import Refusal

COLUMN = np.dtype([("first", "i8"), ("stop", "i8"), ("descriptors", "i8", 2), ("offsets", "i8", 2)])
COUNTERS = ("rows", "cache_hits", "reads", "reads_waited_for", "keep_awake_reads", "rows_to_read_ahead")
CACHED_ROW_OVERHEAD = 18  # bytes for its key, its age and its share of a lock


class Reader:
    """`columns` has this rank's columns of each table.

    The cache has room for the rows of two steps of `step_tokens`, so that one can be read ahead, and `cache_mib` more.
    `threads` read ahead, and help the caller with a large step.
    """

    def __init__(self, columns: Sequence[Sequence[Column]], step_tokens: int, cache_mib: int, threads: int) -> None:
        every = [column for table in columns for column in table]
        self._files = {part.file.descriptor: part.file for column in every for part in column.parts}
        self.shape = len(columns), len(columns[0])
        self.is_direct = all(file.is_direct for file in self._files.values())
        part_bytes = [*(part.shape[1] for part in every[0].parts), 0][:2]
        self.row_bytes = sum(part_bytes)
        self.cache_bytes = 2 * step_tokens * len(every) * (self.row_bytes + CACHED_ROW_OVERHEAD) + cache_mib * 2**20

        described = np.array([_describe(column) for column in every], COLUMN)
        sector = max(file.sector for file in self._files.values())
        settings = np.array(
            [described.ctypes.data, self.shape[1], *part_bytes, sector, self.is_direct, self.cache_bytes, threads]
        )
        self._counters, self._failure = np.zeros(len(COUNTERS), np.int64), np.zeros(3, np.int64)
        self.handle = library().reader_open(settings.ctypes, self._counters.ctypes, self._failure.ctypes)
        if not self.handle:
            raise Refusal(
                f"cannot start the reader of Engram's tables: {os.strerror(ctypes.get_errno())}. It needs Linux's "
                "asynchronous I/O: raise the sysctl fs.aio-max-nr, or let the container call io_setup."
            )
        in_use = described, self._counters, self._failure, self._files
        weakref.finalize(self, _close, self.handle, in_use).atexit = False

    def read(self, table: int, rows: NDArray[np.integer], out: Bytes) -> None:
        """`rows` is [tokens, columns], and `out` gets each one's values and then its scales. One thread at a time.

        A row that is not in its column reads as zeros, as it does in vLLM.
        """
        rows = self._checked(table, rows)
        assert out.flags.c_contiguous and out.nbytes == rows.size * self.row_bytes
        if not library().reader_read(self.handle, table, rows.ctypes, rows.size, out.ctypes):
            self.check()

    def expect(self, table: int, rows: NDArray[np.integer]) -> None:
        """Starts on rows that a later step is likely to want. A wrong guess costs only time."""
        rows = self._checked(table, rows)
        library().reader_expect(self.handle, table, rows.ctypes, rows.size)

    def check(self) -> None:
        """Raises if any read has failed, ahead or not. The reader is of no use after that."""
        code, descriptor, offset = self._failure.tolist()
        if code:
            raise self._files[descriptor].failure(offset, max(code, 0))

    def counters(self) -> dict[str, int]:
        """Totals: `rows` that steps wanted and their `cache_hits`, `reads`, and those of them that were not made ahead.

        A row that was read ahead counts as a hit, and `keep_awake_reads` are not in `reads`. `rows_to_read_ahead` is
        the present backlog.
        """
        return dict(zip(COUNTERS, self._counters.tolist(), strict=True))

    def _checked(self, table: int, rows: NDArray[np.integer]) -> NDArray[np.int32]:
        assert 0 <= table < self.shape[0] and rows.shape[1:] == self.shape[1:]
        return np.ascontiguousarray(rows, np.int32)


def _describe(column: Column) -> tuple[object, ...]:
    values, scales = column.parts[0], column.parts[-1]
    descriptors = values.file.descriptor, scales.file.descriptor
    return column.rows.start, column.rows.stop, descriptors, (values.offset, scales.offset)


def _close(handle: int, in_use: object) -> None:
    """`in_use` lives until the threads have ended."""
    library().reader_close(handle)
