"""The EXL3 weight format, and GPU layers that multiply straight from its packed bits."""

from sparkgap_vllm.exl3.format import Codebook, Matrix, Spec, check_ranks
from sparkgap_vllm.exl3.jit import Kernel, compile_ahead
from sparkgap_vllm.exl3.kernels import DECODE_ROWS
from sparkgap_vllm.exl3.layers import Experts, Linear
from sparkgap_vllm.exl3.needs import experts_kernels, linear_kernels

__all__ = [
    "DECODE_ROWS",
    "Codebook",
    "Experts",
    "Kernel",
    "Linear",
    "Matrix",
    "Spec",
    "check_ranks",
    "compile_ahead",
    "experts_kernels",
    "linear_kernels",
]
