import asyncio
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from sparkgap.checkpoint.contents import summarise
from sparkgap.checkpoint.files import Checkpoint, from_folder
from sparkgap.checkpoint.reading import read_contents
from sparkgap.core.errors import Gated, SparkgapError
from sparkgap.node.headers import BadHeader, parse_header, read_header
from sparkgap.node.partial import ModelFile
from tests.bed.standin_hub import COMMIT, standin_hub
from tests.checks.inventory import shard_start, write_llama

ARRAYS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "none": np.zeros((0, 4), np.int16), "b": np.array(True)}
REAL = save(ARRAYS, {"made": "here"})


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_a_header_says_where_the_real_library_put_each_tensor(tmp_path):
    (path := tmp_path / "real.safetensors").write_bytes(REAL)
    header = read_header(path)
    assert header.metadata == {"made": "here"}
    for name, array in ARRAYS.items():
        tensor = header.tensors[name]
        assert (tensor.shape, REAL[header.data_start :][tensor.start : tensor.end]) == (array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "cut off"),
        (REAL[:20], "cut off"),
        (REAL[:-1], "cut off"),
        (REAL + b"\0", "too long"),
        (b"\xff" * 64, "over the limit"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (shard_start([1]), "not a table"),
        ((200_000).to_bytes(8, "little") + b"[" * 200_000, "damaged"),
        (shard_start({"t": entry(shape=[2**30, 2**30])}) + bytes(8), "not what its type and shape take"),
        (shard_start({"t": entry(shape=[-1, -2])}) + bytes(8), "lacks a proper"),
        (shard_start({"t": entry(shape=[10**4000] * 9)}) + bytes(8), "lacks a proper"),
        (shard_start({"t": entry(dtype=["F32"])}) + bytes(8), "lacks a proper"),
        (shard_start({"t": entry(dtype="TEXT")}) + bytes(8), "not a type"),
        (shard_start({"t": entry(), "u": entry()}) + bytes(8), "overlap"),
        (shard_start({"t": entry(offsets=[8, 16])}) + bytes(16), "gap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_off_or_lying_file_is_refused_by_name(tmp_path, content, words):
    (path := tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(BadHeader, match=rf"bad\.safetensors .*{words}"):
        read_header(path)


def test_a_huge_header_is_refused_from_its_first_eight_bytes():
    asked = []
    with pytest.raises(BadHeader, match="over the limit"):
        parse_header("huge", 2**40, lambda count: asked.append(count) or (2**33).to_bytes(8, "little"))
    assert asked == [8]


@given(st.integers(0, len(REAL) - 1), st.sampled_from(b'0129-"[]{},: \0\xff'), st.integers(0, 1))
def test_a_changed_file_is_accepted_just_when_the_real_library_accepts_it(position, byte, cut):
    content = (REAL[:position] + bytes([byte]) + REAL[position + 1 :])[: len(REAL) - cut]
    try:
        theirs = {name for name, _ in deserialize(content)}
    except SafetensorError:
        theirs = None
    try:
        header = parse_header("file", len(content), lambda count: content[:count])
        header.require_size("file", len(content))
    except BadHeader:
        assert theirs is None
    else:
        assert theirs == set(header.tensors)


def summary(files):
    return summarise({name: len(content) for name, content in files.items()}, lambda name, n: files[name][:n])


def index(**weight_map):
    return {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


def test_shards_are_missed_by_the_index_or_by_their_numbers():
    by_index = summary({"one.safetensors": REAL, **index(a="one.safetensors", c="two.safetensors")})
    by_number = summary({"model-00002-of-00002.safetensors": REAL})
    assert [fault.message for fault in by_index.faults] == ["two.safetensors is missing."]
    assert [fault.message for fault in by_number.faults] == ["model-00001-of-00002.safetensors is missing."]
    assert not by_index.complete


def test_an_index_may_spell_a_path_in_any_way():
    files = {"one.safetensors": REAL, "two.safetensors": REAL, **index(a="./one.safetensors", c="two.safetensors")}
    assert summary(files).complete and not summary(files).faults


def test_files_that_no_engine_would_load_are_left_alone():
    elsewhere = {"layers.1.engram.embed.weight": "47.safetensors"}
    files = {"one.safetensors": REAL, "spare.safetensors": b"junk", **index(a="one.safetensors", **elsewhere)}
    assert summary(files).complete and not summary(files).faults


def read(checkpoint, dry=False):
    return asyncio.run(read_contents(checkpoint, dry=dry))


def test_a_folder_is_read_once_and_again_after_a_change_that_keeps_size_and_time(home, tmp_path, monkeypatch):
    folder = write_llama(tmp_path / "llama")
    assert read(from_folder(str(folder), []), dry=True).complete and not home.exists()
    first = read(from_folder(str(folder), []))
    with monkeypatch.context() as patch:
        patch.delattr("sparkgap.checkpoint.reading.summarise")
        assert read(from_folder(str(folder), [])) == first
    next(home.rglob("*.json")).write_text("{")
    assert read(from_folder(str(folder), [])) == first

    shard = next(folder.glob("*.safetensors"))
    before = shard.stat()
    with shard.open("r+b") as file:
        file.write(b"\xff" * 8)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.name in read(from_folder(str(folder), [])).faults[0].message


@pytest.fixture
def hub(home, monkeypatch):
    files = {"config.json": b'{"model_type": "llama"}', "model.safetensors": save({"w": np.zeros((512, 512))})}
    with standin_hub(files) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        listed = [ModelFile(name=name, size=len(content)) for name, content in files.items()]
        yield server, Checkpoint(model="org/model", revision=COMMIT, files=listed)


def test_a_hub_model_is_read_by_small_ranges_and_only_once(hub):
    server, checkpoint = hub
    with pytest.raises(SparkgapError, match="`sparkgap check` fetches them"):
        read(checkpoint, dry=True)
    contents = read(checkpoint)
    assert (contents.config, contents.groups[0].size) == ({"model_type": "llama"}, 2**21)
    assert 0 < server.sent.total() < 200
    server.ranges.clear()
    assert read(checkpoint, dry=True) == contents and not server.ranges


def test_the_hub_is_not_told_which_coding_agent_runs_sparkgap(hub, monkeypatch, tmp_path):
    server, checkpoint = hub
    server.pages["/api/agent-harnesses"] = b'{"standardEnvVars": ["AGENT"], "harnesses": {"mine": {}}}'
    monkeypatch.setenv("AGENT", "mine")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    read(checkpoint)
    assert {("agent" in path, "agent/" in client) for path, client in server.asked} == {(False, False)}


def test_a_mirror_that_ignores_ranges_gives_the_same(hub):
    server, checkpoint = hub
    server.ignores_ranges = True
    assert read(checkpoint).groups[0].size == 2**21


def test_headers_that_the_hub_refuses_come_with_its_reason(hub):
    with pytest.raises(SparkgapError, match=r"^the hub did not give them \(404 "):
        read(hub[1].model_copy(update={"revision": "0" * 40}))


def test_a_gated_model_is_found_before_any_download(hub):
    with pytest.raises(Gated, match="hf auth login"):
        read(hub[1].model_copy(update={"model": "org/gated"}))
