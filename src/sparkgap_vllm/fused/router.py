"""V4.1's router: the square root of the softplus of each logit is an expert's score, and a bias helps to choose."""

from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit
from sparkgap_vllm.exl3.batch import INT, address, pointer
from sparkgap_vllm.exl3.kernels import divide_up
from sparkgap_vllm.fused import kernels
from sparkgap_vllm.fused.between import Norm

ROUTING = Struct("7P6i2f")  # as in router.cuh


class Router(NamedTuple):
    norm: Norm  # of its inputs
    matrix: torch.Tensor  # BF16 [experts, hidden]
    biases: torch.Tensor  # F32
    image_biases: torch.Tensor | None  # in their place, for these tokens:
    image_tokens: range
    top_k: int
    total_weight: float  # of a row's experts


def route(
    router: Router, x: torch.Tensor, tokens: torch.Tensor, is_dead: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the weights of each row's experts, best first, from rows before their norm. A dead row's are -1."""
    rows, (experts, hidden), launch = len(x), router.matrix.shape, jit.Stream(x.device).launch
    sums = x.new_empty(rows, slices := divide_up(hidden, kernels.ROUTER_CHANNELS), experts + 1, dtype=torch.float32)
    ids, weights = (x.new_empty(rows, router.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    blocks, sizes = slices * divide_up(experts, kernels.ROUTER_EXPERTS), map(INT.pack, (rows, hidden, experts))
    launch(kernels.PROJECT_ROUTER, blocks, *map(pointer, (x, router.norm.weight, router.matrix, sums)), *sizes)
    tensors, images = (sums, router.biases, router.image_biases, tokens, is_dead, ids, weights), router.image_tokens
    counts = hidden, experts, router.top_k, tokens.stride(0) * tokens.itemsize, images.start, len(images)
    routing = ROUTING.pack(*map(address, tensors), *counts, router.norm.epsilon, router.total_weight)
    launch(kernels.choose_experts(experts, hidden), rows, routing)
    return ids, weights
