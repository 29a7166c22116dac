"""Trained weights, as ExLlamaV3 quantized them, on the rows with the largest outliers that entered them.

The weights are from IBM's granite-3.1-1b-a400m-instruct (Apache-2.0). benchmarks/real_weights.py wrote the file.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sparkgap_vllm.exl3 import Experts, Linear, Matrix, reference
from tests.exl3.cases import TOLERANCE, worst_row_error

FILE = Path(__file__).parent / "granite-sample.safetensors"
ROLES = ("gate", "up", "down")
DECODE_AND_PREFILL = (1, 16, 160)


def attention(device):
    tensors = load_file(FILE, device)
    return Matrix.read("attention.matrix", tensors), tensors["attention.rows"], tensors["attention.original"]


def expert(device):
    tensors = load_file(FILE, device)
    return (
        [Matrix.read(f"expert.{role}", tensors) for role in ROLES],
        tensors["expert.rows"],
        tensors["expert.original"],
    )


def all_to_one_expert(x):
    return x, x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1, dtype=torch.float32)


def repeated(x, rows):
    return x[torch.arange(rows) % len(x)]


def test_decoded_attention_matrix_is_as_near_the_original_as_five_bits_allow():
    matrix, x, original = attention("cpu")
    assert worst_row_error(reference.linear(x, matrix), original.double()) < 0.05


def test_decoded_expert_is_as_near_the_original_as_three_bits_allow():
    matrices, x, original = expert("cpu")
    assert worst_row_error(reference.experts(*all_to_one_expert(x), lambda _: matrices), original.double()) < 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("rows", DECODE_AND_PREFILL)
def test_linear_kernels_stay_accurate_on_real_outliers(rows):
    matrix, x, _ = attention("cuda")
    layer, x = Linear([matrix.spec]), repeated(x, rows)
    layer.load(0, matrix)
    assert worst_row_error(layer(x, torch.float32), reference.linear(x, matrix)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("rows", DECODE_AND_PREFILL)
def test_expert_kernels_stay_accurate_on_real_outliers(rows):
    matrices, x, _ = expert("cuda")
    layer, inputs = Experts([[matrix.spec for matrix in matrices]]), all_to_one_expert(repeated(x, rows))
    for role, matrix in zip(ROLES, matrices, strict=True):
        layer.load(0, role, matrix)
    assert worst_row_error(layer(*inputs, torch.float32), reference.experts(*inputs, lambda _: matrices)) < TOLERANCE
