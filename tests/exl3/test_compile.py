"""The kernels fit GB10, which needs only the compiler to tell.

By default each way of building a kernel is tried once. EXL3_COMPILE_ALL=1 tries every format, in some minutes.
"""

import os
import re
from functools import cache
from itertools import pairwise

import pytest

from sparkgap_vllm import in_place
from sparkgap_vllm.exl3 import DECODE_ROWS, Codebook, jit, kernels
from sparkgap_vllm.exl3.kernels import Arithmetic
from sparkgap_vllm.exl3.storage import MAX_INPUTS
from sparkgap_vllm.fused import kernels as fused
from tests.exl3.cases import FORMATS

GB10, GB10_SHARED_BYTES, REGISTERS_OF_A_SCHEDULER = "sm_121a", 99 * 1024, 16384
pytestmark = pytest.mark.engine  # NVRTC takes seconds for each kernel.
SMALL = kernels.rotate_outputs(Arithmetic.DECODE_BYTES, 1, False)


def chosen_kernels():
    yield from (kernels.decode(3, Codebook.MUL1, rows, True) for rows in (1, 24))
    yield from (kernels.decode(5, Codebook.MUL1, rows, False) for rows in (1, 6, 12, 24))
    yield kernels.decode(2.5, Codebook.MUL1, 6, True)
    yield kernels.decode(8, Codebook.MCG, DECODE_ROWS, False)
    yield kernels.prefill(3, Codebook.MUL1)
    yield kernels.prefill(8, Codebook.THREE_INST)
    yield kernels.unpack(5, Codebook.MUL1)
    yield kernels.sort_slots(384)
    yield from (kernels.rows_in(5120, 6), kernels.rows_swiglu(1152), kernels.rows_out(6, False))
    yield from in_place.needed(5120)
    for arithmetic in Arithmetic:
        yield kernels.rotate_inputs(arithmetic, 5120, 2)
        yield kernels.rotate_swiglu(arithmetic, 1152)
        yield kernels.rotate_outputs(arithmetic, 6, False)
    yield from fused.of_layer(Arithmetic.DECODE_BYTES, fused.Widths(5120, 1280, 512, 4096, 4096, 1152), 384, 6)


def all_other_kernels():
    for codebook, bits in FORMATS:
        for routed in (False, True):
            yield from (kernels.decode(bits, codebook, rows, routed) for rows in range(1, DECODE_ROWS + 1))
        yield kernels.prefill(bits, codebook)
        yield kernels.unpack(bits, codebook)
    yield from (kernels.rows_in(inputs, 1) for inputs in (128, 1280, 4096, 15360, MAX_INPUTS))
    yield from (kernels.rows_swiglu(width) for width in (128, 768, 2048, 2304))
    yield from (kernels.rows_out(top_k, True) for top_k in (1, 3, 8, 32))
    for arithmetic in Arithmetic:
        yield from (kernels.rotate_inputs(arithmetic, inputs, 1) for inputs in (128, 1280, 4096, 15360, MAX_INPUTS))
        yield from (kernels.rotate_swiglu(arithmetic, width) for width in (128, 768, 2048, 2304))
        yield from (kernels.rotate_outputs(arithmetic, top_k, True) for top_k in (1, 3, 8, 32))


KERNELS = dict.fromkeys([*chosen_kernels(), *(all_other_kernels() if os.environ.get("EXL3_COMPILE_ALL") else ())])
WITH_A_RING = [kernel for kernel in KERNELS if kernel.header in ("decode.cuh", "prefill.cuh")]


@cache
def for_gb10(kernel):
    return jit.compile_kernel(kernel, GB10)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.instance)
def test_kernel_fits_gb10_without_spills(kernel):
    report = for_gb10(kernel).report
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
    static_shared = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
    assert static_shared + kernel.shared_bytes <= GB10_SHARED_BYTES
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    assert kernels.divide_up(kernel.threads, 4 * kernels.WARP) * kernels.WARP * registers <= REGISTERS_OF_A_SCHEDULER


@pytest.mark.parametrize("kernel", [each for each in KERNELS if each.header == "prefill.cuh"], ids=lambda k: k.instance)
def test_prefill_starts_with_the_registers_that_its_warps_share_out(kernel):
    """With fewer, those that ask for more would wait for ever."""
    compiled = for_gb10(kernel)
    asked = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", compiled.ptx))
    assert 2 * int(asked["inc"]) + int(asked["dec"]) <= 3 * int(re.search(r"Used (\d+) registers", compiled.report)[1])


@pytest.mark.parametrize("kernel", WITH_A_RING, ids=lambda kernel: kernel.instance)
def test_stage_is_fenced_between_its_last_read_and_its_release(kernel):
    """Without the fence the copy engine may refill a stage too soon, on GB10, and no run on Hopper would show it."""
    read, fence, release = "ld.shared", "fence.proxy.async", "mbarrier.arrive.shared"
    steps = re.findall("|".join(map(re.escape, (read, fence, release))), for_gb10(kernel).ptx)
    assert {before for before, step in pairwise(steps) if step == release} == {fence}


def test_kernel_is_compiled_once_for_each_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKGAP_KERNEL_CACHE", str(tmp_path / "kernels"))
    compiled = {architecture: jit.cached_binary(SMALL, architecture) for architecture in ("sm_90a", GB10)}
    assert compiled["sm_90a"] != compiled[GB10]
    monkeypatch.delattr(jit, "compile_kernel")
    assert {architecture: jit.cached_binary(SMALL, architecture) for architecture in compiled} == compiled


def test_cache_that_cannot_be_written_is_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARKGAP_KERNEL_CACHE", str(tmp_path / "file" / "kernels"))
    assert jit.cached_binary(SMALL, GB10).cubin.startswith(b"\x7fELF")
    assert "SPARKGAP_KERNEL_CACHE" in caplog.text


def test_compiler_error_is_shown():
    with pytest.raises(RuntimeError, match=r"(?s)no_such_kernel<1> does not compile for sm_121.*undefined"):
        jit.compile_kernel(jit.Kernel("layout.cuh", "no_such_kernel<1>", 32), GB10)
