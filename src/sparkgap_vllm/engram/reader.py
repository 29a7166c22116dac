"""Reads rows of the Engram tables. Its memory depends on how many rows are asked for, never on the tables' size."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.direct import Bytes, aligned_bytes
from sparkgap_vllm.engram.aio import Queue
from sparkgap_vllm.engram.tables import Table

Integers = NDArray[np.int64]
Rows = NDArray[np.void]  # NumPy moves a row much sooner as one item than as so many bytes.

ROUND_ROWS = 2048  # sent to the disk together, as two reads each
MAX_EXPECTED_ROWS = 8192 * 24  # a large chunk of a prompt on one of two ranks: 52 MB
ROW_BITS = 40  # a key is a table's number above a row's
NOT_HELD = -1


class Reader:
    """`held` has the rows of each table that belong to this rank. Any other row reads as zeros, as it does in vLLM."""

    def __init__(self, tables: Sequence[Table], held: Sequence[range]) -> None:
        tensors = [(table.values, table.scales) for table in tables]
        self._files = [[tensor.file for tensor in pair] for pair in tensors]
        self._descriptors = np.array([[file.descriptor for file in pair] for pair in self._files])
        self._starts = np.array([[tensor.offset for tensor in pair] for pair in tensors])
        self._widths = np.array([tensor.shape[1] for tensor in tensors[0]])
        self._first, self._last = np.array([(rows.start, rows.stop) for rows in held]).T[..., None]
        self._table_keys = np.arange(len(tables))[:, None] << ROW_BITS
        self._sector = max(file.sector for pair in self._files for file in pair)
        self.cached_files = {file for pair in self._files for file in pair if not file.is_direct}
        self.row_bytes = int(self._widths.sum())
        self.reads = 0

        slot = (-(-int(self._widths.max()) // self._sector) + 1) * self._sector  # a row may lie across two sectors
        buffer = aligned_bytes(2 * ROUND_ROWS * slot)
        self._slots = slot * np.arange(2 * ROUND_ROWS).reshape(-1, 2)
        # Item n of a window is the bytes from n on.
        self._windows: list[Rows] = [
            np.ndarray(len(buffer) - width + 1, f"V{width}", buffer.data, strides=(1,)) for width in self._widths
        ]
        self._row, self._parts = np.dtype(f"V{self.row_bytes}"), np.dtype([("", part.dtype) for part in self._windows])
        self._queue = Queue(2 * ROUND_ROWS)
        self._queue.requests["address"] = buffer.ctypes.data + self._slots.ravel()
        self._background = ThreadPoolExecutor(1, "sparkgap-engram")
        self._expected: Future[tuple[Integers, Rows]] | None = None

    def read(self, rows: NDArray[np.integer], out: Bytes) -> None:
        """`rows` is [tokens, tables, columns]. `out` is contiguous, and gets each row's values and then its scales."""
        keys, flat = self._keys(rows), out.reshape(-1).view(self._row)
        flat[keys == NOT_HELD] = bytes(self.row_bytes)
        places = np.flatnonzero(keys != NOT_HELD)
        if self._expected:
            places = self._use_expected(keys, places, flat)
        places = places[np.argsort(keys[places])]
        keys = keys[places]
        is_new = np.ones(len(keys), bool)
        is_new[1:] = keys[1:] != keys[:-1]
        distinct, source = keys[is_new], np.cumsum(is_new) - 1
        for first in range(0, len(distinct), ROUND_ROWS):
            served = slice(*np.searchsorted(source, (first, first + ROUND_ROWS)))
            _copy_rows(self._fetch(distinct[first : first + ROUND_ROWS]), source[served] - first, flat, places[served])

    def expect(self, rows: NDArray[np.integer]) -> None:
        """Starts on rows that the next `read` is likely to want. A wrong guess costs only time."""
        keys = self._keys(rows)[:MAX_EXPECTED_ROWS]
        if not self._expected and len(keys := keys[keys != NOT_HELD]):
            self._expected = self._background.submit(self._fetch_distinct, keys)

    def _keys(self, rows: NDArray[np.integer]) -> Integers:
        is_held = (rows >= self._first) & (rows < self._last)
        keys: Integers = np.where(is_held, rows + self._table_keys, NOT_HELD).ravel()
        return keys

    def _use_expected(self, keys: Integers, places: Integers, out: Rows) -> Integers:
        """Fills the places whose rows have come already, and returns the others."""
        expected, self._expected = self._expected, None
        assert expected
        known, rows = expected.result()
        source = np.searchsorted(known, keys[places]).clip(max=len(known) - 1)
        found: NDArray[np.bool_] = known[source] == keys[places]
        _copy_rows(rows, source[found], out, places[found])
        return places[~found]

    def _fetch_distinct(self, keys: Integers) -> tuple[Integers, Rows]:
        keys = np.unique(keys)
        rows = np.empty(len(keys), self._row)
        for first in range(0, len(keys), ROUND_ROWS):
            rows[first : first + ROUND_ROWS] = self._fetch(keys[first : first + ROUND_ROWS])
        return keys, rows

    def _fetch(self, keys: Integers) -> Rows:
        """One round. The arrays are [rows, 2], for the values and the scales."""
        table, row = keys >> ROW_BITS, keys & (2**ROW_BITS - 1)
        offsets = self._starts[table] + row[:, None] * self._widths
        leads = offsets % self._sector
        needed = leads + self._widths
        requests = self._queue.requests[: offsets.size]
        requests["descriptor"] = self._descriptors[table].ravel()
        requests["offset"] = (offsets - leads).ravel()
        requests["size"] = (needed + -needed % self._sector).ravel()
        results = self._queue.run(offsets.size).reshape(-1, 2)
        self.reads += offsets.size
        if (results < needed).any():
            at, part = np.argwhere(results < needed)[0]
            raise self._files[table[at]][part].failure(int(offsets[at, part]), max(-int(results[at, part]), 0))
        for file in self.cached_files:
            file.drop_cache()
        rows, starts = np.empty(len(keys), self._parts), self._slots[: len(keys)] + leads
        for part, window in enumerate(self._windows):
            rows[f"f{part}"] = window[starts[:, part]]
        return rows.view(self._row)


def _copy_rows(rows: Rows, source: Integers, out: Rows, places: Integers) -> None:
    """In bands, because indexing makes a copy of all that it moves."""
    for first in range(0, len(places), ROUND_ROWS):
        out[places[first : first + ROUND_ROWS]] = rows[source[first : first + ROUND_ROWS]]
