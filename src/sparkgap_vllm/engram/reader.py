"""Reads rows of the Engram tables. Its memory depends on how many rows are asked for, never on the tables' size."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from sparkgap_vllm.checkpoint.direct import Bytes, aligned_bytes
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
        self._files = {tensor.file.descriptor: tensor.file for pair in tensors for tensor in pair}
        self._descriptors = np.array([[tensor.file.descriptor for tensor in pair] for pair in tensors])
        self._starts = np.array([[tensor.offset for tensor in pair] for pair in tensors])
        self._widths = np.array([tensor.shape[1] for tensor in tensors[0]])
        self._first, self._last = np.array([(rows.start, rows.stop) for rows in held]).T[..., None]
        self._tables = np.arange(len(tables))[:, None]
        self._sector = max(file.sector for file in self._files.values())
        self.cached_files = {file for file in self._files.values() if not file.is_direct}
        self.row_bytes = int(self._widths.sum())
        self.reads = 0

        slot = (-(-int(self._widths.max()) // self._sector) + 1) * self._sector  # a row may lie across two sectors
        buffer = aligned_bytes(2 * ROUND_ROWS * slot)
        self._slots = slot * np.arange(2 * ROUND_ROWS)
        # Item n of a window is the bytes from n on.
        self._windows: list[Rows] = [
            np.ndarray(len(buffer) - width + 1, f"V{width}", buffer.data, strides=(1,)) for width in self._widths
        ]
        self._row = np.dtype(f"V{self.row_bytes}")
        self._parts = np.dtype([("values", self._windows[0].dtype), ("scales", self._windows[1].dtype)])
        self._queue = Queue(2 * ROUND_ROWS)
        self._queue.requests["address"] = buffer.ctypes.data + self._slots
        self._background = ThreadPoolExecutor(1, "sparkgap-engram")
        self._expected: Future[tuple[Integers, Rows]] | None = None

    def read(self, rows: NDArray[np.integer], out: Bytes) -> None:
        """`rows` is [tokens, tables, columns]. `out` is contiguous, and gets each row's values and then its scales."""
        # In a decode step the search for repeats would take longer than their reads.
        if rows.size <= ROUND_ROWS and not self._expected and self._is_held(rows).all():
            self._fetch(self._tables, rows, out)
        else:
            self._read_each_once(self._keys(rows), out.reshape(-1).view(self._row))

    def _read_each_once(self, keys: Integers, flat: Rows) -> None:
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
            rows = self._fetch_keys(distinct[first : first + ROUND_ROWS])
            _copy_rows(rows, source[served] - first, flat, places[served])

    def expect(self, rows: NDArray[np.integer]) -> None:
        """Starts on rows that the next `read` is likely to want. A wrong guess costs only time."""
        keys = self._keys(rows)[:MAX_EXPECTED_ROWS]
        if not self._expected and len(keys := keys[keys != NOT_HELD]):
            self._expected = self._background.submit(self._fetch_distinct, keys)

    def _is_held(self, rows: NDArray[np.integer]) -> NDArray[np.bool_]:
        is_held: NDArray[np.bool_] = (rows >= self._first) & (rows < self._last)
        return is_held

    def _keys(self, rows: NDArray[np.integer]) -> Integers:
        keys: Integers = np.where(self._is_held(rows), rows + (self._tables << ROW_BITS), NOT_HELD).ravel()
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
            rows[first : first + ROUND_ROWS] = self._fetch_keys(keys[first : first + ROUND_ROWS])
        return keys, rows

    def _fetch_keys(self, keys: Integers) -> Rows:
        rows = np.empty(len(keys), self._row)
        self._fetch(keys >> ROW_BITS, keys & (2**ROW_BITS - 1), rows)
        return rows

    def _fetch(self, table: Integers, row: NDArray[np.integer], out: Bytes | Rows) -> None:
        """One round, in few steps: in decode the GPU waits for each. A row's values and its scales are two reads."""
        offsets = self._starts[table] + row[..., None] * self._widths
        leads = offsets % self._sector
        needed = leads + self._widths
        requests = self._queue.requests[: offsets.size].reshape(offsets.shape)
        requests["descriptor"] = self._descriptors[table]
        requests["offset"] = offsets - leads
        requests["size"] = needed + -needed % self._sector
        results = self._queue.run(offsets.size)
        self.reads += offsets.size
        if len(failed := (results < needed.ravel()).nonzero()[0]):
            at = failed[0]
            file = self._files[requests["descriptor"].flat[at]]
            raise file.failure(int(offsets.flat[at]), max(-int(results[at]), 0))
        for file in self.cached_files:
            file.drop_cache()
        rows, starts = out.ravel().view(self._parts), self._slots[: offsets.size] + leads.ravel()
        rows["values"], rows["scales"] = self._windows[0][starts[0::2]], self._windows[1][starts[1::2]]


def _copy_rows(rows: Rows, source: Integers, out: Rows, places: Integers) -> None:
    """In bands, because indexing makes a copy of all that it moves."""
    for first in range(0, len(places), ROUND_ROWS):
        out[places[first : first + ROUND_ROWS]] = rows[source[first : first + ROUND_ROWS]]
