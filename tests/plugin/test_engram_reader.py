import errno
import os
import tracemalloc

import numpy as np
import pytest

from sparkgap_vllm.checkpoint import direct, shards
from sparkgap_vllm.engram import aio, reader, tables
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.errors import Refusal
from tests.plugin import checkpoints

# V4.1-Flash's tables, and the first row of the second of two ranks.
HEIGHTS, MIDDLES = (384_006_168, 384_016_682), (192_001_740, 192_007_016)
SHARES = [
    [range(middle) for middle in MIDDLES],
    [range(middle, height) for middle, height in zip(MIDDLES, HEIGHTS, strict=True)],
]


class Config:
    engram_layer_ids, engram_num_embeddings, engram_head_dim = (1, 14), HEIGHTS, 256


class Disk:
    """Tables of the real size in sparse files. Only the rows that a test asks for are written."""

    def __init__(self, folder):
        checkpoints.write_sparse_tables(folder, vars(Config))
        self.tables = tables.find(shards.tensors_in(folder), folder, Config)
        self.random = np.random.default_rng(0)

    def some_rows(self, shares, tokens, columns=12):
        """[tokens, tables, columns], beginning with each share's first row and its last."""
        rows = np.stack([self.random.integers(share.start, share.stop, (tokens, columns)) for share in shares], 1)
        rows[0, :, :2] = [(share[0], share[-1]) for share in shares]
        return rows.astype(np.int32)

    def write(self, rows):
        content = self.random.integers(1, 256, (*rows.shape, 264), np.uint8)
        for index, table in enumerate(self.tables):
            with table.values.file.path.open("r+b") as file:
                for row, data in zip(rows[:, index].ravel().tolist(), content[:, index].reshape(-1, 264), strict=True):
                    os.pwrite(file.fileno(), data[:256], table.values.offset + 256 * row)
                    os.pwrite(file.fileno(), data[256:], table.scales.offset + 8 * row)
                os.fsync(file.fileno())
            table.values.file.drop_cache()
        return content


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


def read(reader, rows):
    reader.read(rows, out := np.full((*rows.shape, 264), 0xEE, np.uint8))
    return out


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("sectors", [(512,), (4096,), ()], ids=["512", "4096", "no direct I/O"])
@pytest.mark.parametrize("at_once", [50, 200], ids=["as a prefill", "as a decode step"])
def test_rows_equal_the_tables_for_either_rank_and_past_4_gib(tmp_path, monkeypatch, rank, sectors, at_once):
    monkeypatch.setattr(reader, "ROUND_ROWS", at_once)
    monkeypatch.setattr(direct, "_reads_directly", lambda path, sector: sector in sectors)
    disk = Disk(tmp_path)
    content = disk.write(rows := disk.some_rows(SHARES[rank], tokens=6))
    assert 256 * int(rows.max()) > 2**35
    assert np.array_equal(read(Reader(disk.tables, SHARES[rank]), rows), content)


def test_another_ranks_rows_are_zeros_and_are_not_read(disk):
    disk.write(rows := disk.some_rows(SHARES[1], tokens=1))
    rows[0, 0, 5] = -1
    assert not read(first := Reader(disk.tables, SHARES[0]), rows).any() and first.reads == 0


def test_repeated_rows_of_a_prompt_are_read_once(disk, monkeypatch):
    monkeypatch.setattr(reader, "ROUND_ROWS", 7)
    content = disk.write(rows := disk.some_rows(SHARES[0], tokens=3))
    order = disk.random.integers(3, size=40)
    assert np.array_equal(read(first := Reader(disk.tables, SHARES[0]), rows[order]), content[order])
    assert first.reads == 2 * rows.size


@pytest.mark.parametrize("guess", [slice(0, 4), slice(2, 6), slice(4, 8), slice(0, 0)])
def test_guess_at_the_next_rows_never_changes_them_and_is_not_read_again(disk, guess):
    content = disk.write(rows := disk.some_rows(SHARES[1], tokens=8))
    (second := Reader(disk.tables, SHARES[1])).expect(rows[guess])
    assert np.array_equal(read(second, rows[:4]), content[:4])
    assert second.reads == 2 * 24 * len({*range(4), *range(8)[guess]})


@pytest.mark.parametrize("ahead", [False, True])
def test_short_read_fails_loudly(disk, ahead):
    rows, last = disk.some_rows(SHARES[1], tokens=1), disk.tables[1].scales
    second = Reader(disk.tables, SHARES[1])
    os.truncate(last.file.path, last.offset + last.nbytes - 1)
    if ahead:
        second.expect(rows)
    with pytest.raises(Refusal, match=r"14\.safetensors at byte 101,.* ends early"):
        read(second, rows[:0] if ahead else rows)


def test_io_error_fails_loudly(disk, monkeypatch):
    monkeypatch.setattr(aio.Queue, "run", lambda queue, count: np.full(count, -errno.EIO))
    with pytest.raises(Refusal, match=r"Input/output error\. Check the disk"):
        read(Reader(disk.tables, SHARES[0]), disk.some_rows(SHARES[0], tokens=1))


def test_request_that_the_kernel_refuses_leaves_the_queue_usable(disk):
    queue, buffer = aio.Queue(2), direct.aligned_bytes(4096)
    queue.requests["address"], queue.requests["size"] = buffer.ctypes.data, 4096
    queue.requests["descriptor"] = disk.tables[0].values.file.descriptor, -1
    with pytest.raises(OSError, match="io_submit: Bad file descriptor"):
        queue.run(2)
    assert queue.run(1).tolist() == [4096]


def test_largest_chunks_on_real_tables_take_under_256_mib_and_no_page_cache(disk):
    chunks = [disk.some_rows(SHARES[0], tokens=8192) for _ in range(2)]
    tracemalloc.start()
    try:
        first, out = Reader(disk.tables, SHARES[0]), np.empty((*chunks[0].shape, 264), np.uint8)
        first.expect(chunks[0])
        first.read(chunks[1], out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    print(f"{peak / 2**20:.0f} MiB")
    assert peak + out.nbytes < 256 * 2**20  # The GPU's copy of `out` is the same memory on a Spark.
    assert checkpoints.cached_bytes(disk.tables[0].values.file.path) < 2**20


def test_tables_of_another_model_are_refused(disk, tmp_path):
    other = type("Other", (Config,), {"engram_num_embeddings": (400_000, 400_000)})
    with pytest.raises(Refusal, match=r"layers\.1\.engram\.embed\.weight .* not .*\(400000, 256\).* same release"):
        tables.find(shards.tensors_in(tmp_path), tmp_path, other)
