"""What the layers refuse, which they do before any kernel runs."""

import pytest
import torch

from sparkgap_vllm.exl3 import Codebook, Experts, Linear, Spec
from sparkgap_vllm.exl3.synthetic import random_matrix
from tests.exl3.cases import DenseCase, ExpertsCase

SPEC = Spec(256, 128, 3, Codebook.MUL1)
DOWN = Spec(128, 256, 3, Codebook.MUL1)


@pytest.mark.parametrize("other", [DOWN, Spec(256, 128, 3, Codebook.MCG)])
def test_parts_need_the_same_inputs_and_codebook(other):
    with pytest.raises(ValueError, match="cannot share a layer"):
        Linear([SPEC, other], "cpu")


def test_down_must_mirror_gate_and_up():
    with pytest.raises(ValueError, match="do not make an expert"):
        Experts([(SPEC, SPEC, SPEC)], device="cpu")


def test_zero_does_not_pass_for_no_swiglu_limit():
    with pytest.raises(ValueError, match="Leave it out for no limit"):
        Experts([(SPEC, SPEC, DOWN)], 0, "cpu")


def test_matrix_must_be_the_one_that_was_announced():
    with pytest.raises(ValueError, match=r"made for a matrix of 256 x 128 at 3 bits .* not 256 x 128 at 4 bits"):
        Linear([SPEC], "cpu").load(0, random_matrix(Spec(256, 128, 4, Codebook.MUL1)))


def test_matrix_is_loaded_once():
    layer = Linear([SPEC], "cpu")
    layer.load(0, random_matrix(SPEC))
    with pytest.raises(ValueError, match="loaded already"):
        layer.load(0, random_matrix(SPEC))


def test_layer_with_a_matrix_missing_does_not_run():
    layer = Experts([(SPEC, SPEC, DOWN)], device="cpu")
    layer.load(0, "gate", random_matrix(SPEC))
    layer.load(0, "up", random_matrix(SPEC))
    with pytest.raises(RuntimeError, match=r"never loaded.*expert 0 \(128 x 256"):
        layer(torch.ones(1, 256).bfloat16(), torch.zeros(1, 1).int(), torch.ones(1, 1))


@pytest.mark.parametrize("x", [torch.ones(2, 640), torch.ones(2, 512).bfloat16(), torch.ones(2, 3, 640).bfloat16()])
def test_input_of_the_wrong_type_or_shape_is_refused(x):
    with pytest.raises(ValueError, match="takes BF16 rows of 640 values"):
        DenseCase.small(device="cpu").layer(x)


def test_routing_must_cover_every_row():
    case = ExpertsCase.small(device="cpu")
    x, ids, weights = case.inputs(4)
    with pytest.raises(ValueError, match=r"expert_weights must be \[4 rows, top k\]"):
        case.layer(x, ids, weights[:3])


def test_no_rows_give_no_rows():
    dense, experts = DenseCase.small(device="cpu"), ExpertsCase.small(device="cpu")
    assert dense.layer(*dense.inputs(0)).shape == (0, 512)
    assert experts.layer(*(tensor[:0] for tensor in experts.inputs(1))).shape == (0, 384)
