"""Which instance of each CUDA kernel serves a layer, and with what thread block. Nothing here needs a GPU."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.jit import Kernel
from sparkgap_vllm.exl3.kernels import WARP, Arithmetic, divide_up

SOURCES = Path(__file__).parent / "cuda"
BETWEEN, ROUTER = str(SOURCES / "between.cuh"), str(SOURCES / "router.cuh")

# These mirror the CUDA sources.
STREAMS = 4
SUMS = STREAMS * (2 + STREAMS) + 1
SLICE, ROW_GROUP = 64, 8
ROUTER_EXPERTS, ROUTER_CHANNELS = 32, 512
MAX_WARPS = 16

PROJECT_ROUTER = Kernel(ROUTER, "project_router", WARP * ROW_GROUP)


@cache
def mix_streams(has_output: bool) -> Kernel:
    return Kernel(str(SOURCES / "streams.cuh"), f"mix_streams<{int(has_output)}>", STREAMS * SLICE)


@cache
def for_rows(template: str, arithmetic: Arithmetic, channels: int) -> Kernel:
    """One of the kernels that give a row of so many channels to a thread block."""
    quads = divide_up(blocks := channels // BLOCK, MAX_WARPS)
    return Kernel(BETWEEN, f"{template}<{arithmetic.name}, {quads}>", WARP * divide_up(blocks, quads))


@cache
def sum_experts(arithmetic: Arithmetic, top_k: int) -> Kernel:
    return Kernel(BETWEEN, f"sum_experts<{arithmetic.name}, {top_k}>", WARP * (top_k + 1))


@cache
def choose_experts(experts: int, hidden: int) -> Kernel:
    warps = divide_up(experts, WARP)
    return Kernel(ROUTER, f"choose_experts<{warps}, {divide_up(hidden, ROUTER_CHANNELS)}>", WARP * warps)


class Widths(NamedTuple):
    """The channels of a row in each of those kernels."""

    normalize_inputs: int  # the hidden size
    normalize_latents: int  # the query's or the key's, whichever is wider
    embed_queries: int  # a head's
    rotate_heads: int  # the inputs of wo_a
    rotate_through: int  # those of wo_b
    gate_experts: int  # an expert's width


def of_layer(arithmetic: Arithmetic, widths: Widths, experts: int, top_k: int) -> list[Kernel]:
    """All that a layer launches besides its matrices' kernels."""
    by_rows = (for_rows(template, arithmetic, channels) for template, channels in widths._asdict().items())
    router = PROJECT_ROUTER, choose_experts(experts, widths.normalize_inputs)
    return [mix_streams(False), mix_streams(True), *by_rows, *router, sum_experts(arithmetic, top_k)]
