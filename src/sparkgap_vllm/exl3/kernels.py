"""Which instance of each CUDA kernel serves a layer, and with what thread block. Nothing here needs a GPU."""

from enum import Enum
from functools import cache
from typing import NamedTuple

from sparkgap_vllm.exl3.format import BLOCK, Codebook
from sparkgap_vllm.exl3.jit import Kernel
from sparkgap_vllm.exl3.storage import PANEL_INPUTS, SPAN_BLOCKS

# These mirror the CUDA sources.
WARP = 32
LINE_BYTES = 128
BARRIER_BYTES = 16
RUNS_PER_TILE = 8
TILE_ROWS, ROW_GRAIN, JOB_BYTES = 128, 16, 16
LANES_OF_A_BLOCK = 4
MAX_DECODE_SLOTS = 512

DECODE_ROWS = 64
SHARED_BYTES = 99 * 1024  # the most that GB10 gives a thread block
DECODE_PLAN_BYTES = 9 * 1024


class Arithmetic(Enum):
    DECODE_BYTES = 0
    DECODE_HALVES = 1

    @classmethod
    def of(cls, codebook: Codebook) -> "Arithmetic":
        return cls.DECODE_BYTES if codebook is Codebook.MUL1 else cls.DECODE_HALVES


class DecodeShape(NamedTuple):
    runs: int  # of each tile's eight, for one warp: more runs cost fewer instructions, fewer share out more evenly
    teams: int
    stages: int
    registers: int  # a thread; what is left lets the kernels before and after overlap with this one


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def decodes(rows: int, top_k: int = 1) -> bool:
    return rows <= DECODE_ROWS and rows * top_k <= MAX_DECODE_SLOTS


@cache
def decode(bits: float, codebook: Codebook, rows: int, routed: bool) -> Kernel:
    tile_rows, most_tiles = (4, 6) if codebook is Codebook.MUL1 else (8, 4)
    tiles = divide_up(rows, tile_rows)
    tiles = min(tiles, 8 // tile_rows) if routed else divide_up(tiles, divide_up(tiles, most_tiles))
    runs, teams, stages, registers = _decode_shape(bits, codebook, rows, routed, tiles * tile_rows)
    rows_in_ring = tiles * tile_rows if tiles > 2 else 0
    stage_bytes = teams * (_panel_bytes(bits) + rows_in_ring * LINE_BYTES) + BARRIER_BYTES
    stages = min(stages, (SHARED_BYTES - DECODE_PLAN_BYTES) // stage_bytes)
    instance = _instance("decode", round(2 * bits), codebook, runs, tiles, stages, teams, registers)
    return Kernel("decode.cuh", instance, WARP * (teams * RUNS_PER_TILE // runs + 1), stages * stage_bytes)


def _decode_shape(bits: float, codebook: Codebook, rows: int, routed: bool, job_rows: int) -> DecodeShape:
    if job_rows > 8:
        return DecodeShape(runs=2, teams=2, stages=4, registers=168)
    if job_rows > 4 and not routed:
        return DecodeShape(runs=2, teams=3, stages=4, registers=96)
    if not routed:
        return DecodeShape(runs=2, teams=5, stages=3, registers=64)
    if codebook is not Codebook.MUL1 or bits not in (1, 2, 3, 4):
        return DecodeShape(runs=4, teams=4, stages=3, registers=128)
    if rows <= 2:
        return DecodeShape(runs=4, teams=6, stages=3, registers=96)
    return DecodeShape(runs=8, teams=4, stages=3, registers=128)


@cache
def prefill(bits: float, codebook: Codebook) -> Kernel:
    stage_bytes = TILE_ROWS * LINE_BYTES + SPAN_BLOCKS * _panel_bytes(bits) + BARRIER_BYTES
    stages = SHARED_BYTES // (stage_bytes + JOB_BYTES)
    instance = _instance("prefill", round(2 * bits), codebook, stages)
    return Kernel("prefill.cuh", instance, 4 * WARP * (SPAN_BLOCKS + 1), stages * stage_bytes)


@cache
def unpack(bits: float, codebook: Codebook) -> Kernel:
    return Kernel("unpack.cuh", _instance("unpack", round(2 * bits), codebook), 4 * WARP)


@cache
def sort_slots(experts: int) -> Kernel:
    threads = 1024
    return Kernel("sort.cuh", _instance("sort_slots", threads), threads, 4 * experts)


def rows_together(channels: int) -> int:
    """How many rows a thread block of `rows_in` or `rows_swiglu` takes."""
    return max(1, 64 // (channels // BLOCK))


@cache
def rows_in(channels: int, top_k: int) -> Kernel:
    return Kernel("rows.cuh", _instance("rows_in", channels // BLOCK, top_k), _row_threads(channels))


@cache
def rows_swiglu(channels: int) -> Kernel:
    return Kernel("rows.cuh", _instance("rows_swiglu", channels // BLOCK), _row_threads(channels))


@cache
def rows_out(top_k: int, float32: bool) -> Kernel:
    return Kernel("rows.cuh", _instance("rows_out", top_k, int(float32)), 4 * WARP)


def _row_threads(channels: int) -> int:
    return WARP * divide_up(LANES_OF_A_BLOCK * rows_together(channels) * channels // BLOCK, WARP)


@cache
def rotate_inputs(arithmetic: Arithmetic, channels: int, parts: int) -> Kernel:
    return _row_kernel("rotate_inputs", arithmetic, channels, parts)


@cache
def rotate_swiglu(arithmetic: Arithmetic, channels: int) -> Kernel:
    return _row_kernel("rotate_swiglu", arithmetic, channels)


@cache
def rotate_outputs(arithmetic: Arithmetic, top_k: int, float32: bool) -> Kernel:
    instance = _instance("rotate_outputs", arithmetic, top_k, int(float32))
    return Kernel("rotate.cuh", instance, WARP * top_k)


def _row_kernel(name: str, arithmetic: Arithmetic, channels: int, *more: int) -> Kernel:
    """A thread block for one row, with many warps for the sake of latency."""
    blocks = channels // BLOCK
    quads = divide_up(blocks, 16)
    warps = divide_up(blocks, quads)
    return Kernel("rotate.cuh", _instance(name, arithmetic, divide_up(blocks, warps), *more), WARP * warps)


def _panel_bytes(bits: float) -> int:
    return round(PANEL_INPUTS * BLOCK * bits / 8)


def _instance(template: str, *arguments: int | Enum) -> str:
    return f"{template}<{', '.join(value.name if isinstance(value, Enum) else str(value) for value in arguments)}>"
