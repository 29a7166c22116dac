import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file

from sparkgap.node import derived, overlay
from sparkgap.node.calls import CallError

SHARDS = {
    "a.safetensors": {"bias": np.arange(3, dtype=np.float16), "w": np.ones((4, 2), np.int16)},
    "b.safetensors": {"other": np.ones(5, np.float32)},
}


def apply(folder, content, names=SHARDS, whole=True):
    for name, tensors in SHARDS.items():
        save_file(tensors, folder / name, {"format": "pt"})
    (folder / "overlay").write_bytes(content)
    overlay.apply(f"{folder}/out", str(folder), list(names), f"{folder}/overlay", whole)
    return folder / "out"


def test_only_the_named_tensors_change_and_the_stock_files_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(derived, "LINK_FROM_BYTES", 1)
    out = apply(tmp_path, save({"w": np.full((4, 2), 0.5, np.float32)}))
    assert {name: (each.dtype, each.sum()) for name, each in load_file(out / "a.safetensors").items()} == {
        "bias": (np.float16, 3),
        "w": (np.float32, 4),
    }
    assert safe_open(out / "a.safetensors", "np").metadata() == {"format": "pt"}
    assert (out / "b.safetensors").readlink() == tmp_path / "b.safetensors"
    assert (tmp_path / "a.safetensors").read_bytes() == save(SHARDS["a.safetensors"], {"format": "pt"})
    assert derived.made({str(out): ""})


def test_a_worker_with_some_shards_takes_what_concerns_them(tmp_path):
    content = save({"w": np.zeros((4, 2), np.int16), "other": np.zeros(5, np.float32)})
    assert load_file(apply(tmp_path, content, ["b.safetensors"], whole=False) / "b.safetensors")["other"].sum() == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (save({"v": np.ones(1)}), "has none such"),
        (save({"w": np.ones((2, 4))}), "has the shape"),
        (save({"w": np.ones((4, 2))})[:-1], "is cut off"),
        (save({}), "no tensor"),
    ],
    ids=["name", "shape", "cut", "empty"],
)
def test_an_overlay_for_another_pack_is_refused(tmp_path, content, words):
    with pytest.raises(CallError, match=words):
        apply(tmp_path, content)
    assert not (tmp_path / "out").exists()


@given(st.integers(0, 71), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_a_refusal_or_a_whole_shard(place, noise):
    content = bytearray(save({"w": np.zeros((4, 2), np.int16)}))
    content[place : place + len(noise)] = noise
    with tempfile.TemporaryDirectory() as folder:
        try:
            out = apply(Path(folder), content)
        except CallError:
            assert not Path(folder, "out").exists()
        else:
            assert load_file(out / "a.safetensors").keys() == {"bias", "w"}
