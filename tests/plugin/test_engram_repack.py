"""What the launcher repacks, read by the plugin."""

import itertools
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from sparkgap.node import repack
from sparkgap.node.calls import CallError
from sparkgap_vllm.checkpoint.shards import tensors_in
from sparkgap_vllm.engram import tables
from sparkgap_vllm.engram.reader import Reader
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.synthetic import TINY, Form, files, write_engram
from tests.plugin import checkpoints
from tests.plugin.engram_disk import read

SMALL = TINY | {"engram_n_heads": 2}
CONFIG = SimpleNamespace(**SMALL)
HEIGHTS = [101, 103, 107, 109, 113, 127], [131, 137, 139, 149, 151, 157]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Both the model's config and the tables."""
    write_engram(folder := tmp_path_factory.mktemp("source"), SMALL)
    files.write_description(folder, SMALL, Form.EXL3)
    return folder


def columns(found, rank, ranks):
    return [tables.columns_of(*table, tables.share_of(rank, ranks)) for table in zip(found, HEIGHTS, strict=True)]


def every_row(of_tables):
    """Their content, and the reads that each took."""
    rows = np.array([[np.resize(column.rows, 157) for column in table] for table in of_tables]).transpose(0, 2, 1)
    content = read(reader := Reader(of_tables, 1024, cache_mib=0, threads=1), rows)
    return content, reader.counters()["reads"] / sum(len(column.rows) for table in of_tables for column in table)


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2)])
def test_rank_gets_every_row_of_its_columns_in_one_read_and_stores_no_other(source, tmp_path, monkeypatch, rank, ranks):
    monkeypatch.setattr(repack, "BAND_ROWS", 50)
    list(repack.repack(tmp_path, source, source, rank, ranks))
    exact, reads = every_row(columns(tables.find(tensors_in(source), source, CONFIG), rank, ranks))
    found, repacked_reads = every_row(columns(tables.find_repacked(tmp_path, CONFIG), rank, ranks))
    assert exact.any(-1).all() and np.array_equal(found, exact) and (reads, repacked_reads) == (2, 1)
    assert len(tensors_in(tmp_path)) == 12 // ranks


def test_real_tables_get_the_published_columns(tmp_path):
    checkpoints.write_sparse_tables(tmp_path, checkpoints.FULL_SIZE)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": checkpoints.FULL_SIZE}))
    both = [repack.columns_of(tmp_path, tmp_path, rank, 2) for rank in range(2)]
    assert [column.rows.stop for column in both[1][11::12]] == [384_006_168, 384_016_682]
    assert all(101e9 < sum(len(each.rows) * each.row_bytes for each in of_rank) < 102e9 for of_rank in both)


def test_run_that_is_cut_short_is_not_served_and_goes_on_where_it_stopped(source, tmp_path):
    list(itertools.islice(repack.repack(tmp_path, source, source), 10))
    (tmp_path / repack.UNCHECKED).write_text("half a column")
    assert not tables.is_repacked(tmp_path)
    assert list(repack.repack(tmp_path, source, source)) == [f"column {n} of 12" for n in (10, 11, 12)]
    assert tables.is_repacked(tmp_path) and len(os.listdir(tmp_path)) == 13


def test_another_ranks_folder_or_a_later_format_is_refused(source, tmp_path):
    list(repack.repack(tmp_path, source, source, 0, 2))
    with pytest.raises(Refusal, match=r"lacks rows 101 to 204 of layer 1's .* another rank"):
        columns(tables.find_repacked(tmp_path, CONFIG), 1, 2)
    (tmp_path / repack.DESCRIPTION).write_text('{"format": 2}')
    with pytest.raises(Refusal, match="from a later sparkgap"):
        tables.find_repacked(tmp_path, CONFIG)


def test_what_cannot_be_repacked_is_named(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    faults = {
        "lacks layer 1's Engram table of 4,000 rows": (tmp_path, source),
        "config.json does not describe Engram tables": (source, tmp_path),
        "GiB on disk": (source, source),
    }
    for words, folders in faults.items():
        with pytest.raises(CallError, match=words):
            list(repack.repack(tmp_path / "out", *folders))
