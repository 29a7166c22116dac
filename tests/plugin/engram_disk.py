"""Engram tables of V4.1's real size in sparse files. Only the rows that a test asks for are written."""

import os

import numpy as np

from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.engram import tables
from sparkgap_vllm.engram.reader import Reader
from tests.plugin import checkpoints

HEIGHTS, COLUMNS, ROW_BYTES = (384_006_168, 384_016_682), 24, 264


class Config:
    engram_layer_ids, engram_num_embeddings, engram_head_dim = (1, 14), HEIGHTS, 256


class Disk:
    """One of two ranks' view of them."""

    def __init__(self, folder, rank=1):
        checkpoints.write_sparse_tables(folder, vars(Config))
        self.tables = tables.find(shards.tensors_in(folder), folder, Config)
        heights = [[rows // COLUMNS] * (COLUMNS - 1) + [rows // COLUMNS + rows % COLUMNS] for rows in HEIGHTS]
        self.columns = [
            tables.columns_of(*table, tables.share_of(rank, 2)) for table in zip(self.tables, heights, strict=True)
        ]
        self.random = np.random.default_rng(0)

    def reader(self, step_tokens=64, cache_mib=0, threads=2):
        return Reader(self.columns, step_tokens, cache_mib, threads)

    def some_rows(self, tokens):
        """[tables, tokens, columns], beginning with each column's last row and its first."""
        first, stop = np.array([[(c.rows.start, c.rows.stop) for c in table] for table in self.columns]).T
        rows = self.random.integers(first, stop, (tokens, *first.shape))
        rows[:2] = [stop - 1, first][:tokens]
        return np.ascontiguousarray(rows.transpose(2, 0, 1), np.int32)

    def write(self, rows):
        content = self.random.integers(1, 127, (*rows.shape, ROW_BYTES), np.uint8)
        for table, of_table, rows_data in zip(self.tables, rows, content, strict=True):
            with table.values.file.path.open("r+b") as file:
                for row, data in zip(of_table.ravel().tolist(), rows_data.reshape(-1, ROW_BYTES), strict=True):
                    os.pwrite(file.fileno(), data[:256], table.values.offset + 256 * row)
                    os.pwrite(file.fileno(), data[256:], table.scales.offset + 8 * row)
                os.fsync(file.fileno())
            table.values.file.drop_cache()
        return content

    def cut_last_byte(self):
        last = self.tables[1].scales
        os.truncate(last.file.path, last.offset + last.nbytes - 1)


def read(reader, rows):
    out = np.full((*rows.shape, ROW_BYTES), 0xEE, np.uint8)
    for table, of_table in enumerate(rows):
        reader.read(table, of_table, out[table])
    return out
