"""The boundary between two sublayers, at which V4.1's four residual streams are mixed (mHC)."""

from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit
from sparkgap_vllm.exl3.batch import address
from sparkgap_vllm.exl3.kernels import divide_up
from sparkgap_vllm.fused import kernels
from sparkgap_vllm.fused.kernels import STREAMS

BOUNDARY, SINKHORN = Struct("10P2i"), Struct("6P2i3f0P")  # as in streams.cuh


class Mixer(NamedTuple):
    """A boundary's weights, in F32, and the model's constants."""

    projection: torch.Tensor
    scales: torch.Tensor
    biases: torch.Tensor
    iterations: int
    rms_epsilon: float
    epsilon: float
    post_scale: float


class Coefficients(NamedTuple):
    pre: torch.Tensor | None  # [rows, stream]; None takes the first stream
    post: torch.Tensor | None  # [rows, stream, 1]
    comb: torch.Tensor | None  # [rows, from stream, to stream]


class Mixed(NamedTuple):
    """`coefficients` are filled by a later kernel, which is given `sinkhorn`."""

    streams: torch.Tensor
    collapsed: torch.Tensor
    mean: torch.Tensor | None
    coefficients: Coefficients
    sinkhorn: bytes
    sums: torch.Tensor


def mix(
    mixer: Mixer, streams: torch.Tensor, output: torch.Tensor | None, previous: Coefficients, with_mean: bool = False
) -> Mixed:
    """Adds a sublayer's `output`, if any, to the BF16 streams of [rows, 4, hidden], and collapses them for the next."""
    rows, _, hidden = streams.shape
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (output, streams, *previous)]
    mixed = streams.contiguous() if output is None else streams.new_empty(streams.shape)
    collapsed, mean = streams.new_empty(rows, hidden), streams.new_empty(rows, hidden) if with_mean else None
    shapes = (hidden // kernels.SLICE, kernels.SUMS), (STREAMS,), (STREAMS, 1), (STREAMS, STREAMS)
    sums, *coefficients = (streams.new_empty(rows, *shape, dtype=torch.float32) for shape in shapes)
    boundary = BOUNDARY.pack(*map(address, (*inputs, mixer.projection, mixed, collapsed, mean, sums)), rows, hidden)
    blocks = hidden // kernels.SLICE * divide_up(rows, kernels.ROW_GROUP)
    jit.Stream(streams.device).launch(kernels.mix_streams(output is not None), blocks, boundary)
    tensors = sums, mixer.scales, mixer.biases, *coefficients
    constants = mixer.iterations, mixer.rms_epsilon, mixer.epsilon, mixer.post_scale
    sinkhorn = SINKHORN.pack(*map(address, tensors), hidden, *constants)
    return Mixed(mixed, collapsed, mean, Coefficients(*coefficients), sinkhorn, sums)
