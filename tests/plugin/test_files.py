"""Reading checkpoints, and the generator that makes them."""

import contextlib
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from sparkgap_vllm.adapter.v41 import names
from sparkgap_vllm.checkpoint import bulk, direct, shards
from sparkgap_vllm.checkpoint.pack import Pack
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Codebook, Linear, Matrix
from sparkgap_vllm.exl3.format import share
from sparkgap_vllm.synthetic import SIX_LAYERS, TINY, Form, files
from sparkgap_vllm.synthetic import __main__ as command
from sparkgap_vllm.synthetic.tensors import Projection
from tests.data import read_inventory
from tests.plugin import checkpoints


def pack_of(folder, tensors):
    save_file(tensors, folder / "one.safetensors")
    return Pack(shards.checkpoint_in(folder))


@pytest.mark.parametrize("codebook", Codebook)
@pytest.mark.parametrize("cut", ["cut_inputs", "cut_outputs"])
def test_ranks_share_read_from_the_file_is_its_cut_of_the_matrix(tmp_path, monkeypatch, codebook, cut):
    monkeypatch.setattr(shards, "BAND_BYTES", 10_000)
    tensors = Projection("m", 256, 512, 3).draw(Form.EXL3, codebook, "cpu")
    pack = pack_of(tmp_path, tensors)
    for rank in range(2):
        piece = getattr(pack.piece("m"), cut)(share(256 if cut == "cut_inputs" else 512, rank, 2))
        exact = getattr(Matrix.read("m", tensors), cut)(rank, 2)
        found = piece.read()
        assert piece.spec == found.spec == exact.spec and found.codebook is codebook
        assert all(torch.equal(getattr(found, name), getattr(exact, name)) for name in ("trellis", "suh", "svh"))


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_matrices_read_in_bulk_are_those_read_one_by_one(tmp_path, monkeypatch, padding):
    monkeypatch.setattr(bulk, "BATCH_BYTES", 96 * 4096)
    sizes = [(256, 512), (256, 256), (1024, 1024), (512, 256), (256, 256)]  # The third is larger than a batch.
    for file in "ab":
        tensors = {}
        for number, size in enumerate(sizes):
            tensors |= Projection(f"{file}{number}", *size, 3).draw(Form.EXL3, Codebook.MUL1, "cpu")
        forms = {name: (checkpoints.DTYPE_NAMES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()}
        offsets = checkpoints.write_sparse(path := tmp_path / f"{file}.safetensors", forms, padding)
        with path.open("r+b") as out:
            for name, tensor in tensors.items():
                os.pwrite(out.fileno(), tensor.numpy().tobytes(), offsets[name])
    pack, half = Pack(shards.checkpoint_in(tmp_path)), slice(128, 256)
    wholes = [pack.piece(name) for name in pack.exl3_matrices()]
    pieces = [*wholes, *(cut for piece in wholes for cut in (piece.cut_inputs(half), piece.cut_outputs(half)))]
    for piece, found in zip(pieces, list(bulk.read_matrices(pieces, torch.device("cpu"))), strict=True):
        exact = piece.read()
        assert all(torch.equal(getattr(found, name), getattr(exact, name)) for name in ("trellis", "suh", "svh"))
        Linear([piece.spec], "cpu").load(0, found)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("is_direct", [True, False])
def test_tensors_are_read_at_any_alignment_and_leave_no_page_cache(tmp_path, monkeypatch, padding, is_direct):
    if not is_direct:
        monkeypatch.setattr(direct, "_reads_directly", lambda path, sector: False)
    exact, path = torch.randn(300, 1001), tmp_path / "one.safetensors"
    offset = checkpoints.write_sparse(path, {"t": ("F32", exact.shape)}, padding)["t"]
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), exact.numpy().tobytes(), offset)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    stored = shards.checkpoint_in(tmp_path)["t"]
    assert torch.equal(stored.read(), exact) and torch.equal(stored.rows(slice(7, 9)).read(), exact[7:9])
    assert checkpoints.cached_bytes(path) == 0


def test_unfinished_download_is_refused(tmp_path):
    checkpoints.write_sparse(path := tmp_path / "one.safetensors", {"t": ("F32", (1000,))})
    stored = shards.checkpoint_in(tmp_path)["t"]
    os.truncate(path, 3000)
    with pytest.raises(Refusal, match="the file ends early"):
        stored.read()
    with pytest.raises(Refusal, match=r"has 3,000 of its 4,0\d\d bytes"):
        shards.checkpoint_in(tmp_path)
    (tmp_path / shards.INDEX).write_text(json.dumps({"weight_map": {"t": path.name, "u": "two.safetensors"}}))
    with pytest.raises(Refusal, match=r"lacks 1 of the model's files, such as two\.safetensors"):
        shards.checkpoint_in(tmp_path)


def test_only_the_files_of_the_wanted_tensors_are_opened(tmp_path):
    checkpoints.write_sparse(tmp_path / "two.safetensors", {"mtp.t": ("F32", (4,))})
    (tmp_path / "one.safetensors").write_text("not a header")
    files = {"t": "one.safetensors", "mtp.t": "two.safetensors"}
    (tmp_path / shards.INDEX).write_text(json.dumps({"weight_map": files}))
    assert list(shards.checkpoint_in(tmp_path, "mtp.")) == ["mtp.t"]
    with pytest.raises(Refusal, match=r"one\.safetensors is not a safetensors file"):
        shards.checkpoint_in(tmp_path)


LEAVES = st.none() | st.integers(-2, 9) | st.sampled_from(["F32", "F7", 0.5])
ENTRIES = st.fixed_dictionaries(
    {key: LEAVES | st.lists(LEAVES, max_size=2) for key in ("dtype", "shape", "data_offsets")}
)
HEADERS = st.dictionaries(st.just("t"), ENTRIES | LEAVES).map(lambda header: json.dumps(header).encode())


@given(st.binary(max_size=20) | HEADERS.map(lambda text: len(text).to_bytes(8, "little") + text + bytes(400)))
def test_any_file_is_read_or_refused(tmp_path_factory, content):
    (folder := tmp_path_factory.getbasetemp() / "any").mkdir(exist_ok=True)
    (folder / "one.safetensors").write_bytes(content)
    with contextlib.suppress(Refusal):
        assert all(stored.read().shape == stored.shape for stored in shards.checkpoint_in(folder).values())


def test_matrix_with_wrong_scales_is_refused_by_name(tmp_path):
    tensors = Projection("m", 128, 256, 3).draw(Form.EXL3, Codebook.MCG, "cpu")
    with pytest.raises(Refusal, match=r"m is not an EXL3 matrix\. The svh .* not torch\.float32"):
        pack_of(tmp_path, tensors | {"m.svh": tensors["m.svh"].float()}).piece("m")


@pytest.mark.parametrize(
    ("matrices", "ranks", "complaint"),
    [
        (["head", "layers.0.ffn.experts.0.w1"], 4, r"an expert's width \(2304\), the vocabulary \(129280\)"),
        (["layers.0.ffn.experts.0.w1"], 3, r"the output groups \(8\)"),
    ],
)
def test_real_widths_suit_one_or_two_ranks(matrices, ranks, complaint):
    pack = Pack(dict.fromkeys(f"{matrix}.trellis" for matrix in matrices))
    config = SimpleNamespace(**SIX_LAYERS)
    names.check_ranks(pack, config, 2)
    with pytest.raises(Refusal, match=rf"{ranks} ranks cannot share {complaint}\. .* would work: 1, 2\.$"):
        names.check_ranks(pack, config, ranks)


def kinds(tensors):
    """Names without their numbers, and shapes without what depends on the width or on the number of experts."""
    return {
        (re.sub(r"\.\d+\.", ".", name), dtype, shape[1:] if ".gate." in name else shape[:2])
        for name, (dtype, shape) in tensors.items()
        if ".engram.embed." not in name
    }


@pytest.mark.parametrize(("form", "published"), [(Form.EXL3, "exl3-2.9bpw-43shard"), (Form.NATIVE, "native")])
def test_generator_has_the_published_names_dtypes_shapes_and_shards(form, published):
    one_expert = {"n_routed_experts": 1, "dspark_n_routed_experts": 1}
    first_layers = {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    headers = checkpoints.generated_headers(SIX_LAYERS | one_expert | first_layers, form).values()
    assert set().union(*map(kinds, headers)) == kinds(checkpoints.inventory(published))

    listing = read_inventory(f"deepseek-v4.1-flash.{published}")["shards"]
    generated = files.shards(checkpoints.FULL_SIZE | one_expert, form)
    for (file, weights), (real_file, prefixes, *_) in zip(generated.items(), map(dict.values, listing), strict=True):
        assert file == real_file and all(f"{weight.name}.".startswith(tuple(prefixes)) for weight in weights)


def test_generator_that_cannot_write_says_so_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "SIX_LAYERS", TINY)
    monkeypatch.setattr("sys.argv", ["synthetic", str(tmp_path), "--experts", "8"])
    monkeypatch.setattr(files, "save_file", lambda tensors, path, metadata: save_file(tensors, path / "absent"))
    with pytest.raises(SystemExit, match=r"Cannot write to .* room to spare"):
        command.main()
    assert not any(tmp_path.iterdir())
