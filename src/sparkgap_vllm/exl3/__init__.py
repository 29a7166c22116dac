"""The EXL3 weight format, and GPU layers that multiply straight from its packed bits."""

from sparkgap_vllm.exl3.batch import DECODE_ROWS
from sparkgap_vllm.exl3.format import Codebook, Matrix, Spec, check_ranks
from sparkgap_vllm.exl3.layers import Experts, Linear

__all__ = ["DECODE_ROWS", "Codebook", "Experts", "Linear", "Matrix", "Spec", "check_ranks"]
