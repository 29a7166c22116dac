"""A server compiles ahead what its layers need, and after that no call compiles."""

from types import SimpleNamespace

import pytest
import torch

from sparkgap_vllm.exl3 import (
    DECODE_ROWS,
    Codebook,
    Spec,
    compile_ahead,
    experts_kernels,
    jit,
    linear_kernels,
    unpacked,
)
from tests.exl3.cases import DenseCase, ExpertsCase

ROWS = (*range(1, DECODE_ROWS + 3), 100, 200, unpacked.MIN_ROWS)


@pytest.fixture
def launched(monkeypatch):
    """A stand-in for the GPU, which notes each kernel and runs none."""
    kernels = set()
    monkeypatch.setattr(jit, "Stream", lambda _: SimpleNamespace(launch=lambda kernel, *_: kernels.add(kernel)))
    monkeypatch.setattr(jit, "multiprocessors", lambda *_: 48)
    monkeypatch.setattr(jit, "resident_blocks", lambda *_: 48)
    for product in ("mm", "bmm"):  # which have no `out_dtype` on a CPU
        monkeypatch.setattr(torch, product, lambda *_, **__: None)
    return kernels


def call_at_every_row_count(case):
    inputs = case.inputs(max(ROWS))
    for rows in ROWS:
        for dtype in (torch.bfloat16, torch.float32):
            case.layer(*(tensor[:rows] for tensor in inputs), dtype)


def needs_of_experts(case):
    return experts_kernels([[matrix.spec for matrix in expert] for expert in case.matrices], case.top_k)


@pytest.mark.parametrize("codebook", Codebook)
@pytest.mark.parametrize("widths", [(5,), (5, 3, 8)])
def test_linear_layer_launches_exactly_the_kernels_listed(launched, codebook, widths):
    parts = [Spec(2176, 128, bits, codebook) for bits in widths]
    call_at_every_row_count(DenseCase(parts, "cpu"))
    assert launched == linear_kernels(parts)


@pytest.mark.parametrize("codebook", [Codebook.MUL1, Codebook.MCG])
@pytest.mark.parametrize(("experts", "top_k"), [(2, 1), (4, 4), (12, 12), (32, 8)])
def test_experts_launch_exactly_the_kernels_listed(launched, codebook, experts, top_k):
    case = ExpertsCase([(3, 3, 3), (2, 4, 5)] * (experts // 2), codebook, 256, 128, top_k, device="cpu")
    call_at_every_row_count(case)
    assert launched == needs_of_experts(case)


@pytest.mark.gpu
def test_no_call_compiles_or_loads_a_kernel_after_compile_ahead(monkeypatch):
    parts = [Spec(1664, 128, 5, Codebook.MUL1)] * 5  # shapes whose rotations no other test has compiled
    dense, experts = DenseCase(parts), ExpertsCase([(3, 3, 3)] * 14, Codebook.MUL1, 1664, 1408, top_k=7)
    compile_ahead(linear_kernels(parts) | needs_of_experts(experts), torch.device("cuda"))
    monkeypatch.delattr(jit, "cached_binary")
    for case in (dense, experts):
        call_at_every_row_count(case)
    torch.cuda.synchronize()
