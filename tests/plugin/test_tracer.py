"""What loading code may do to a matrix on the way to its parameter: here, the second rank's half of its rows."""

import pytest
import torch

from sparkgap_vllm.adapter.tracer import Copy, Tracer
from sparkgap_vllm.errors import Refusal


def arrives(load):
    copy = Copy("q_proj", slice(4, 8), first_column=0, parameter_row=0)
    load(Tracer.of("qkv_proj", (6, 8), [copy]), Tracer.of("q_proj", (8, 8)))
    return copy.arrived.all()


@pytest.mark.parametrize(
    "load",
    [
        lambda into, matrix: into.data.narrow(0, 0, 4).copy_(matrix.narrow(0, 4, 4)),
        lambda into, matrix: into.__setitem__(slice(4), matrix.to(into.device, into.dtype).chunk(2)[1].contiguous()),
        lambda into, matrix: (into[:1].copy_(matrix[4:5]), into[1:4].copy_(matrix[5:]), into[4:].zero_()),
    ],
)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_matrix_may_be_cut_and_copied_and_its_padding_filled(load, is_inference):
    with torch.inference_mode(is_inference):
        assert arrives(load)


def test_part_of_a_matrix_does_not_count_as_all():
    assert not arrives(lambda into, matrix: into[:3].copy_(matrix[4:7]))


@pytest.mark.parametrize(
    ("load", "complaint"),
    [
        (lambda into, matrix: into[:4].copy_(matrix[:4]), "moves q_proj"),
        (lambda into, matrix: into[1:5].copy_(matrix[4:]), "moves q_proj"),
        (lambda into, matrix: into[:4, :4].copy_(matrix[4:, :4]), "moves q_proj"),
        (lambda into, matrix: into[:4].copy_(matrix[4:5]), "moves q_proj"),
        (lambda into, matrix: into[:4].copy_(matrix.T[4:]), "reorders q_proj"),
        (lambda into, matrix: into[:4].copy_(matrix[1::2]), "reorders q_proj"),
        (lambda into, matrix: matrix[[1, 0]], "reorders q_proj"),
        (lambda into, matrix: matrix.t().contiguous().view(-1), "reorders q_proj"),
        (lambda into, matrix: 2 * matrix, "applies `.*mul.*` to q_proj"),
        (lambda into, matrix: torch.cat([matrix, matrix]), "applies `cat` to q_proj"),
        (lambda into, matrix: matrix[4:].zero_(), "applies `zero_` to q_proj"),
        (lambda into, matrix: into[3:].zero_(), "applies `zero_` to qkv_proj"),
        (lambda into, matrix: into[:4].copy_(torch.ones(4, 8)), "writes other values into qkv_proj"),
        (lambda into, matrix: torch.ones(8, 8).copy_(matrix), "keeps a copy of q_proj"),
    ],
)
def test_anything_else_is_refused_by_name(load, complaint):
    with pytest.raises(Refusal, match=complaint):
        arrives(load)
