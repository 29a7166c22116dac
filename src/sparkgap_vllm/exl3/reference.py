"""EXL3 in plain tensor operations and float64: the oracle that the kernels are tested against."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from sparkgap_vllm.exl3.format import BLOCK, TILE, Codebook, Matrix, tiles

CODE_BITS = 16
WORD_MASK = 0xFFFFFFFF
BAND_VALUES = 2**22


def decode(trellis: torch.Tensor, codebook: Codebook) -> torch.Tensor:
    """The F16 [inputs, outputs] values that a trellis holds, before the rotations and scales."""
    values = codebook_values(codebook).to(trellis.device)[_codes(trellis)]
    input_tiles, output_tiles, _ = values.shape
    # A weight's place in its tile's stream is, from the top bit down: output % 8, input // 2 % 4, output // 8,
    # input // 8 and input % 2.
    digits = values.view(input_tiles, output_tiles, 8, 4, 2, 2, 2)
    return digits.permute(0, 5, 3, 6, 1, 4, 2).reshape(input_tiles * TILE, output_tiles * TILE)


def weight(matrix: Matrix) -> torch.Tensor:
    """The float64 [inputs, outputs] matrix W that the layer stands for: y = x W."""
    rotated = _hadamard(_hadamard(decode(matrix.trellis, matrix.codebook).double()).T).T
    return matrix.suh.double()[:, None] * rotated * matrix.svh.double()


def bf16_weight(matrix: Matrix) -> torch.Tensor:
    """The weight as a plain checkpoint stores it, [outputs, inputs]. Decoding takes 50 bytes a value, so in bands."""
    outputs = matrix.spec.outputs
    step = BLOCK * max(1, BAND_VALUES // (BLOCK * matrix.spec.inputs))
    bands = (slice(first, first + step) for first in range(0, outputs, step))
    parts = (replace(matrix, trellis=matrix.trellis[:, tiles(band)], svh=matrix.svh[band]) for band in bands)
    return torch.cat([weight(part).T.bfloat16() for part in parts]).contiguous()


def linear(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return x.double() @ weight(matrix)


def experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    matrices: Callable[[int], tuple[Matrix, Matrix, Matrix]],
    swiglu_limit: float = math.inf,
) -> torch.Tensor:
    """Routed experts, where `matrices` gives an expert's gate, up and down. A negative id adds nothing."""
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in sorted(set(expert_ids[expert_ids >= 0].tolist())):
        gate, up, down = matrices(expert)
        rows, choices = torch.nonzero(expert_ids == expert, as_tuple=True)
        gated = torch.nn.functional.silu(linear(x[rows], gate).clamp(max=swiglu_limit))
        hidden = gated * linear(x[rows], up).clamp(-swiglu_limit, swiglu_limit)
        total.index_add_(0, rows, linear(hidden, down) * expert_weights[rows, choices, None].double())
    return total


@cache
def codebook_values(codebook: Codebook) -> torch.Tensor:
    """The F16 value of each 16-bit code."""
    codes = torch.arange(1 << CODE_BITS)
    if codebook is Codebook.MUL1:
        product = codes * 0x83DCD12D
        byte_sum = ((product[:, None] >> torch.arange(0, 32, 8)) & 0xFF).sum(1)
        slope, offset = _as_f16(torch.tensor([0x1EEE, 0xC931])).unbind()
        return ((1024 + byte_sum) * slope + offset).half()
    product = codes * 0xCBAC1FED if codebook is Codebook.MCG else codes * 89226354 + 64248484
    halves = (product & 0x8FFF8FFF) ^ 0x3B603B60
    return (_as_f16(halves >> 16) + _as_f16(halves & 0xFFFF)).half()


def _codes(trellis: torch.Tensor) -> torch.Tensor:
    """For every tile, the 256 windows of 16 bits into its circular stream."""
    words = trellis.contiguous().view(torch.int32).long() & WORD_MASK
    stream_bits = 32 * words.shape[-1]
    last_bit = torch.arange(1, TILE * TILE + 1, device=trellis.device) * stream_bits // (TILE * TILE) - 1
    word = last_bit // 32
    pair = (words[..., word - 1] & 0xFFFF) << 32 | words[..., word]  # index -1 closes the circle
    return (pair >> (31 - last_bit % 32)) & 0xFFFF


def _as_f16(bits: torch.Tensor) -> torch.Tensor:
    return bits.to(torch.uint16).view(torch.float16).double()


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """Rotates each block of 128 along the last axis."""
    return (x.reshape(-1, BLOCK) @ _sylvester(x.device)).view(x.shape) / math.sqrt(BLOCK)


@cache
def _sylvester(device: torch.device) -> torch.Tensor:
    matrix = pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device=device)
    while len(matrix) < BLOCK:
        matrix = torch.kron(pair, matrix)
    return matrix
