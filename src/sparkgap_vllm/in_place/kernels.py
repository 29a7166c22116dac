"""The launches. Tensors are on one GPU, which is the current one."""

from functools import cache
from pathlib import Path
from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit
from sparkgap_vllm.exl3.batch import FLOAT, INT, address, pointer
from sparkgap_vllm.exl3.kernels import WARP, divide_up

# These mirror the CUDA sources.
STREAMS, CHUNK = 4, 8
PROJECTED = Struct("7P3i4fi")

_BOUNDARY, _ROPE = (str(Path(__file__).parent / "cuda" / name) for name in ("boundary.cuh", "rope.cuh"))
SINKHORN, ROPE = jit.Kernel(_BOUNDARY, "sinkhorn_rows", 4 * WARP), jit.Kernel(_ROPE, "rope_in_place", 8 * WARP)


def suits(hidden: int, streams: int) -> bool:
    return streams == STREAMS and hidden % CHUNK == 0


def needed(hidden: int) -> tuple[jit.Kernel, ...]:
    return _mix(hidden), SINKHORN, ROPE


@cache
def _mix(hidden: int) -> jit.Kernel:
    return jit.Kernel(_BOUNDARY, f"mix_in_place<{hidden // CHUNK}>", 4 * WARP)


class Mixer(NamedTuple):
    """What turns the projected streams into coefficients, in the order of vLLM's arguments."""

    scales: torch.Tensor
    biases: torch.Tensor
    rms_epsilon: float
    pre_epsilon: float
    sinkhorn_epsilon: float
    post_scale: float
    iterations: int

    def coefficients(self, mixes: torch.Tensor, squares: torch.Tensor, width: int) -> tuple[torch.Tensor, ...]:
        """The next `pre`, `post` and `comb`, from partial sums: [splits, rows, 24] and [splits, rows]."""
        splits, rows = squares.shape
        results = tuple(mixes.new_empty(rows, STREAMS, *more) for more in ((), (1,), (STREAMS,)))
        addresses = map(address, (mixes, squares, self.scales, self.biases, *results))
        projected = PROJECTED.pack(*addresses, splits, rows, width, *self[2:])
        jit.Stream(mixes.device).launch(SINKHORN, divide_up(rows * WARP, SINKHORN.threads), projected)
        return results


class Boundary(NamedTuple):
    """What a sublayer leaves."""

    output: torch.Tensor  # BF16 [rows, hidden]
    streams: torch.Tensor  # BF16 [rows, 4, hidden]
    post: torch.Tensor  # F32 [rows, to stream, 1]
    comb: torch.Tensor  # F32 [rows, from stream, to stream]

    def add(self) -> None:
        """Mixes the streams, and adds the output to them."""
        self._launch(None, None, None, epsilon=0, updates=True)

    def collapse(self, pre: torch.Tensor, norm: torch.Tensor, epsilon: float, *, updates: bool) -> torch.Tensor:
        """The next sublayer's input, from the streams as `add` leaves them. Without `updates` they stay as they are."""
        assert (pre.dtype, norm.dtype) == (torch.float32, torch.bfloat16)
        self._launch(pre, norm, collapsed := torch.empty_like(self.output), epsilon=epsilon, updates=updates)
        return collapsed

    def _launch(self, *others: torch.Tensor | None, epsilon: float, updates: bool) -> None:
        tensors, (rows, hidden) = (*self, *others), self.output.shape
        assert all(each is None or each.is_contiguous() for each in tensors)
        assert self.output.dtype == self.streams.dtype == torch.bfloat16 and self.comb.dtype == torch.float32
        arguments = *map(pointer, tensors), FLOAT.pack(epsilon), INT.pack(updates)
        jit.Stream(self.output.device).launch(_mix(hidden), rows, *arguments)


def rotate_heads(
    heads: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, back: bool = False
) -> torch.Tensor:
    """RoPE on the ends of BF16 [rows, heads, values]. `cos_sin` has each position's cosines and then its sines."""
    rows, count, size = heads.shape
    assert heads.stride()[1:] == (size, 1) and positions.is_contiguous() and cos_sin.is_contiguous()
    assert (heads.dtype, positions.dtype, cos_sin.dtype) == (torch.bfloat16, torch.int64, torch.float32)
    sizes = heads.stride(0) // CHUNK, count, size // CHUNK, cos_sin.shape[1] // CHUNK
    arguments = *map(pointer, (heads, positions, cos_sin)), *map(INT.pack, sizes), FLOAT.pack(-1 if back else 1)
    jit.Stream(heads.device).launch(ROPE, rows, *arguments)
    return heads
