"""Each rank's share of a layer, wherever the cut falls. The oracle is the whole matrix, decoded."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn.functional import pad

from sparkgap_vllm.checkpoint import shards
from sparkgap_vllm.checkpoint.pack import Pack
from sparkgap_vllm.checkpoint.shares import Axis, padded, share_dense, share_experts
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Codebook, Spec, reference
from sparkgap_vllm.exl3.synthetic import random_matrix

SIDES = range(128, 641, 128)


@pytest.fixture(scope="module")
def piece(tmp_path_factory):
    """Gives the stored matrix that has room for so many inputs and outputs."""
    torch.manual_seed(0)
    folder, tensors = tmp_path_factory.mktemp("matrices"), {}
    for inputs, outputs in {*((128, side) for side in SIDES), *((side, 128) for side in SIDES)}:
        matrix = random_matrix(Spec(inputs, outputs, 2, Codebook.THREE_INST))
        tensors |= {f"{inputs}x{outputs}.{name}": getattr(matrix, name) for name in ("trellis", "suh", "svh")}
    save_file(tensors, folder / "all.safetensors")
    pack = Pack(shards.checkpoint_in(folder))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine its threads wait for each other far longer than they work.
    yield lambda inputs, outputs: pack.piece(f"{padded(inputs)}x{padded(outputs)}")
    torch.set_num_threads(threads)


def product(share, x):
    out = torch.cat([reference.linear(pad(x, share.padding), piece.read()) for piece in share.pieces], 1)
    return torch.cat([out[:, columns] for columns in share.kept], 1)


OWN_WIDTHS = st.sampled_from([32, 64, 128]) | st.integers(1, 160)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(own=OWN_WIDTHS, ranks=st.integers(1, 4))
def test_ranks_products_add_up_when_the_inputs_are_cut(piece, own, ranks):
    matrix, x = piece(own * ranks, 100), torch.randn(2, own * ranks)
    cuts = [Axis.split(own, rank, ranks) for rank in range(ranks)]
    found = sum(product(share_dense([matrix], cut, [Axis.split(100, 0, 1)]), x[:, cut.own]) for cut in cuts)
    torch.testing.assert_close(found, x.double() @ reference.weight(matrix.read())[: own * ranks, :100])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(owns=st.lists(OWN_WIDTHS, min_size=1, max_size=2), ranks=st.integers(1, 2), is_one_matrix=st.booleans())
def test_a_rank_gets_its_own_outputs_of_each_part(piece, owns, ranks, is_one_matrix):
    widths, x = [own * ranks for own in owns], torch.randn(2, 100)
    stored = [sum(widths)] if is_one_matrix else widths
    matrices = [piece(100, width) for width in stored]
    weights = [reference.weight(matrix.read())[:100, :width] for matrix, width in zip(matrices, stored, strict=True)]
    whole = (x.double() @ torch.cat(weights, 1)).split(widths, 1)
    for rank in range(ranks):
        share = share_dense(matrices, Axis.split(100, 0, 1), [Axis.split(own, rank, ranks) for own in owns])
        torch.testing.assert_close(product(share, x), torch.cat([part.chunk(ranks, 1)[rank] for part in whole], 1))


def test_padded_matrices_are_refused_where_nothing_says_where_they_end(piece):
    with pytest.raises(Refusal, match="does not say where each one ends"):
        share_dense([piece(100, 480), piece(100, 480)], Axis.split(100, 0, 1), [Axis.split(960, 0, 1)])


def test_an_experts_blocks_are_dealt_out_in_turn_while_each_rank_gets_one(piece):
    experts = [(piece(128, 600), piece(128, 600), piece(600, 128))]
    for turn, widths in enumerate([(128, 256, 256), (256, 256, 128), (256, 128, 256)]):
        _, ups, downs = zip(*(share_experts(experts, 128, 600, rank, 3, turn)[0] for rank in range(3)), strict=True)
        assert tuple(up.spec.outputs for up in ups) == tuple(down.spec.inputs for down in downs) == widths
        assert torch.equal(torch.cat([up.read().trellis for up in ups], 1), experts[0][1].read().trellis)
    with pytest.raises(Refusal, match=r"6 ranks cannot share 128x640, which has 600\. .* at most 5\."):
        share_experts(experts, 128, 600, 0, 6, 0)
