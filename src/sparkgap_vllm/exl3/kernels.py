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
ROW_GRAIN = 16
MAX_DECODE_SLOTS = 512

DECODE_ROWS = 64
SHARED_BYTES = 99 * 1024  # the most that GB10 gives a thread block
DECODE_PLAN_BYTES = 9 * 1024


class Arithmetic(Enum):
    DECODE_BYTES = 0
    DECODE_HALVES = 1
    PREFILL = 2

    @classmethod
    def of(cls, codebook: Codebook, rows: int, top_k: int) -> "Arithmetic":
        if rows > DECODE_ROWS or rows * top_k > MAX_DECODE_SLOTS:
            return cls.PREFILL
        return cls.DECODE_BYTES if codebook is Codebook.MUL1 else cls.DECODE_HALVES


class DecodeShape(NamedTuple):
    runs: int  # of each tile's eight, for one warp: more runs cost fewer instructions, fewer share out more evenly
    teams: int
    stages: int
    registers: int  # a thread; what is left lets the kernels before and after overlap with this one


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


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


def prefill_tile_rows(rows_per_expert: float) -> int:
    """Low tiles need so few registers that two thread blocks share a multiprocessor."""
    return 64 if rows_per_expert <= 56 else 128


@cache
def prefill(bits: float, codebook: Codebook, tile_rows: int) -> Kernel:
    stage_bytes = tile_rows * LINE_BYTES + SPAN_BLOCKS * _panel_bytes(bits) + BARRIER_BYTES
    stages = min(6, SHARED_BYTES // stage_bytes)
    instance = _instance("prefill", round(2 * bits), codebook, tile_rows, SPAN_BLOCKS, stages)
    return Kernel("prefill.cuh", instance, 4 * WARP * SPAN_BLOCKS, stages * stage_bytes)


@cache
def unpack(bits: float, codebook: Codebook) -> Kernel:
    return Kernel("unpack.cuh", _instance("unpack", round(2 * bits), codebook), 4 * WARP)


@cache
def sort_slots(experts: int, tile_rows: int) -> Kernel:
    threads = 1024
    return Kernel("sort.cuh", _instance("sort_slots", threads, tile_rows), threads, 4 * experts)


@cache
def rotate_inputs(arithmetic: Arithmetic, channels: int, parts: int) -> Kernel:
    return _row_kernel("rotate_inputs", arithmetic, channels, 8, parts)


@cache
def rotate_swiglu(arithmetic: Arithmetic, channels: int) -> Kernel:
    return _row_kernel("rotate_swiglu", arithmetic, channels, 3)


def output_quads(arithmetic: Arithmetic, top_k: int) -> int:
    """How many blocks of a row one thread block of rotate_outputs takes."""
    return min(8, 64 // top_k) if arithmetic is Arithmetic.PREFILL else 1


@cache
def rotate_outputs(arithmetic: Arithmetic, top_k: int, float32: bool) -> Kernel:
    instance = _instance("rotate_outputs", arithmetic, output_quads(arithmetic, top_k), top_k, int(float32))
    return Kernel("rotate.cuh", instance, WARP * top_k)


def _row_kernel(name: str, arithmetic: Arithmetic, channels: int, prefill_quads: int, *more: int) -> Kernel:
    """A thread block for one row: many warps in decode, for latency; in prefill few, with more loads in flight each."""
    blocks = channels // BLOCK
    quads = max(divide_up(blocks, 16), prefill_quads if arithmetic is Arithmetic.PREFILL else 1)
    warps = divide_up(blocks, quads)
    return Kernel("rotate.cuh", _instance(name, arithmetic, divide_up(blocks, warps), *more), WARP * warps)


def _panel_bytes(bits: float) -> int:
    return round(PANEL_INPUTS * BLOCK * bits / 8)


def _instance(template: str, *arguments: int | Enum) -> str:
    return f"{template}<{', '.join(value.name if isinstance(value, Enum) else str(value) for value in arguments)}>"
