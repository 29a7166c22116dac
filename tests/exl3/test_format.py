from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sparkgap_vllm.exl3 import Codebook, Matrix, Spec, check_ranks, reference
from sparkgap_vllm.exl3.synthetic import random_matrix

# Random trellises, and what ExLlamaV3 1.6.5 made of them.
VECTORS = load_file(Path(__file__).parent / "exllamav3-vectors.safetensors")
DECODED = sorted(name.removesuffix(".decoded") for name in VECTORS if name.endswith(".decoded"))
V41_CUTS = {"expert width": 2304, "vocabulary": 129280}


@pytest.mark.parametrize("name", DECODED)
def test_decoder_matches_exllamav3_bit_for_bit(name):
    decoded = reference.decode(VECTORS[f"{name}.trellis"], Codebook(name.partition(".")[0]))
    assert torch.equal(decoded.view(torch.int16), VECTORS[f"{name}.decoded"].view(torch.int16))


def test_rotated_and_scaled_weight_matches_exllamav3():
    matrix = Matrix.read("layer", VECTORS | {"layer.mul1": torch.tensor(0)})
    expected = VECTORS["layer.weight"].double()
    assert matrix.spec == Spec(256, 256, 3, Codebook.MUL1)
    assert (reference.weight(matrix) - expected).norm() / expected.norm() < 1e-3


def test_codebook_is_named_by_the_matrixs_own_marker():
    names = {"a.mul1", "b.mcg", "c.trellis"}
    assert [Codebook.of(prefix, names) for prefix in "abc"] == [Codebook.MUL1, Codebook.MCG, Codebook.THREE_INST]


def test_width_is_read_from_the_trellis_shape():
    assert Spec.of((320, 144, 40), Codebook.MUL1) == Spec(5120, 2304, 2.5, Codebook.MUL1)


@pytest.mark.parametrize(
    ("shape", "codebook", "complaint"),
    [
        ((8, 8, 40), Codebook.MCG, "not 2.5"),
        ((8, 8, 144), Codebook.MUL1, "not 9"),
        ((8, 36, 48), Codebook.MUL1, "multiples of 128"),
        ((8, 8), Codebook.MUL1, "three axes"),
    ],
)
def test_impossible_trellis_is_refused(shape, codebook, complaint):
    with pytest.raises(ValueError, match=complaint):
        Spec.of(shape, codebook)


def test_swapped_scales_are_refused():
    matrix = random_matrix(Spec(128, 256, 3, Codebook.MUL1))
    with pytest.raises(ValueError, match=r"suh .* must be torch.float16 \(128,\)"):
        replace(matrix, suh=matrix.svh, svh=matrix.suh)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_shares_make_up_the_whole_matrix(ranks):
    matrix = random_matrix(Spec(128 * ranks, 256 * ranks, 3, Codebook.MUL1))
    whole = reference.weight(matrix)
    by_input = [reference.weight(matrix.cut_inputs(rank, ranks)) for rank in range(ranks)]
    by_output = [reference.weight(matrix.cut_outputs(rank, ranks)) for rank in range(ranks)]
    torch.testing.assert_close(torch.cat(by_input, dim=0), whole)
    torch.testing.assert_close(torch.cat(by_output, dim=1), whole)


def test_cut_inside_a_block_is_refused_with_the_rank_counts_that_work():
    matrix = random_matrix(Spec(128, 2304, 3, Codebook.MUL1))
    with pytest.raises(ValueError, match=r"4 ranks cannot share .*would work: 1, 2, 3, 6, 9, 18\.$"):
        matrix.cut_outputs(0, 4)


def test_rank_counts_that_work_suit_every_width():
    check_ranks(V41_CUTS, 2)
    with pytest.raises(ValueError, match=r"3 ranks cannot share vocabulary \(129280\)\. .*would work: 1, 2\.$"):
        check_ranks(V41_CUTS, 3)


def test_rank_outside_the_count_is_refused():
    with pytest.raises(ValueError, match="no rank 2 among 2"):
        random_matrix(Spec(256, 256, 3, Codebook.MUL1)).cut_inputs(2, 2)
