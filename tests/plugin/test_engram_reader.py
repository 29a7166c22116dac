import os
import time

import numpy as np
import pytest

from sparkgap_vllm.checkpoint import direct, shards
from sparkgap_vllm.engram import library, tables
from sparkgap_vllm.errors import Refusal
from tests.plugin import checkpoints
from tests.plugin.engram_disk import Config, Disk, read
from tests.plugin.inside import memory


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


def expect(reader, rows):
    for table, of_table in enumerate(rows):
        reader.expect(table, of_table)


def until_read_ahead(reader):
    while reader.counters()["rows_to_read_ahead"]:
        time.sleep(0.001)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("sectors", [(512,), (4096,), ()], ids=["512", "4096", "no direct I/O"])
def test_rows_equal_the_tables_for_either_rank_and_past_4_gib(tmp_path, monkeypatch, rank, sectors):
    monkeypatch.setattr(direct, "_reads_directly", lambda path, sector: sector in sectors)
    disk = Disk(tmp_path, rank)
    content = disk.write(rows := disk.some_rows(tokens=6))
    assert 256 * int(rows.max()) > 2**35
    assert np.array_equal(read(disk.reader(), rows), content)
    assert checkpoints.cached_bytes(disk.tables[0].values.file.path) < 2**16


def test_rows_outside_their_column_are_zeros_and_are_not_read(disk):
    disk.write(rows := disk.some_rows(tokens=2))
    rows[:, 0] += 1
    rows[:, 1] -= 1
    rows[0, 0, 5] = -1
    assert not read(reader := disk.reader(), rows).any() and reader.counters()["reads"] == 0


def test_row_is_read_once_whichever_thread_or_step_wants_it(disk):
    content, reader = disk.write(rows := disk.some_rows(tokens=3)), disk.reader(threads=4)
    for order in disk.random.integers(3, size=(2, 500)):
        assert np.array_equal(read(reader, rows[:, order]), content[:, order])
    counters = reader.counters()
    assert (counters["reads"], counters["rows"] - counters["cache_hits"]) == (2 * rows.size, rows.size)


@pytest.mark.parametrize("step_tokens", [0, 5], ids=["one set", "a few"])
def test_rows_are_right_while_threads_evict_each_others(disk, step_tokens):
    content, reader = disk.write(rows := disk.some_rows(tokens=40)), disk.reader(step_tokens, threads=4)
    for guess, order in disk.random.integers(40, size=(10, 2, 70)):
        expect(reader, rows[:, guess])
        assert np.array_equal(read(reader, rows[:, order]), content[:, order])


def test_cache_keeps_the_rows_in_use_and_forgets_the_others(disk):
    rows, reader = disk.some_rows(tokens=400), disk.reader(step_tokens=16)
    for first in range(2, 400, 2):
        read(reader, rows[:, [0, 1, first, first + 1]])
    assert reader.counters()["reads"] == 2 * rows.size
    read(reader, rows[:, 2:4])
    assert reader.counters()["reads"] == 2 * (rows.size + rows[:, 2:4].size)


@pytest.mark.parametrize("guess", [range(4), range(2, 6), range(4, 8), range(0)])
def test_guess_at_the_next_rows_never_changes_them_and_is_not_read_again(disk, guess):
    content, reader = disk.write(rows := disk.some_rows(tokens=8)), disk.reader()
    expect(reader, rows[:, guess])
    until_read_ahead(reader)
    assert np.array_equal(read(reader, rows[:, :4]), content[:, :4])
    assert reader.counters()["reads_waited_for"] == 2 * 24 * len({*range(4)} - {*guess})


@pytest.mark.parametrize("ahead", [False, True])
def test_short_read_fails_loudly_and_for_good(disk, ahead):
    rows, reader = disk.some_rows(tokens=50), disk.reader()
    disk.cut_last_byte()
    if ahead:
        expect(reader, rows)
    for wanted in (rows, rows[:, 1:2]):
        with pytest.raises(Refusal, match=r"14\.safetensors at byte 101,.* ends early"):
            read(reader, wanted)


def test_read_that_the_kernel_refuses_fails_loudly(disk, tmp_path):
    reader = disk.reader()
    with (tmp_path / "for writing").open("wb") as file:
        os.dup2(file.fileno(), disk.tables[0].values.file.descriptor)
    with pytest.raises(Refusal, match=r"1\.safetensors .* Bad file descriptor\. Check the disk"):
        read(reader, disk.some_rows(tokens=1))


def test_reader_takes_the_memory_that_it_states_and_gives_it_back(disk):
    rows, threads = disk.some_rows(tokens=2048), len(os.listdir("/proc/self/task"))
    library.library()
    before = memory.held()
    read(reader := disk.reader(2048, cache_mib=64), rows)
    expect(reader, disk.some_rows(tokens=2048))  # It is closed in the middle of these.
    assert abs(memory.held() - before - reader.cache_bytes) < 2**24 < reader.cache_bytes
    del reader
    assert memory.held() - before < 2**24 and len(os.listdir("/proc/self/task")) <= threads


def test_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "/absent/cc")
    with pytest.raises(Refusal, match=r"(?s)Install gcc.*/absent/cc"):
        library.library.__wrapped__()


def test_tables_of_another_model_are_refused(disk, tmp_path):
    other = type("Other", (Config,), {"engram_num_embeddings": (400_000, 400_000)})
    with pytest.raises(Refusal, match=r"layers\.1\.engram\.embed\.weight .* not .*\(400000, 256\).* same release"):
        tables.find(shards.tensors_in(tmp_path), tmp_path, other)
