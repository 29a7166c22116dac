"""A call of many rows on its way through the kernels. All scratch memory belongs to the call, so streams share none."""

from functools import lru_cache
from struct import Struct

import torch

from sparkgap_vllm.exl3 import jit, kernels
from sparkgap_vllm.exl3.batch import FLOAT, INT, PROJECTION, SLOTS, Products, address, packed, pointer
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.kernels import divide_up
from sparkgap_vllm.exl3.storage import SPAN_BLOCKS, Storage

UNPACKING_IN_ROWS = 92  # Unpacking a weight costs as much as multiplying this many rows by it.
SPAN_TIMES = {1: 0.65, 2: 1}  # by its blocks. With one, half of the warps rest.
# Past this size of their rotated inputs, a layer's parts go one after another, through the same memory.
TOGETHER_BYTES = 256 * 2**20

SCHEDULE = Struct("3P2i")  # mirrors the struct of that name in the CUDA sources


class Prefill:
    """For experts, `ids` says where each row goes. It holds only the last multiplication's products."""

    _products: Products

    def __init__(self, layer: Storage, rows: int, ids: torch.Tensor | None = None) -> None:
        self._device, self._rows = layer.device, rows
        self._launch = jit.Stream(layer.device).launch
        self._top_k = 1 if ids is None else ids.shape[1]
        self._slot_count = rows * self._top_k
        self._positions = self._tiles = self._tile_count = None
        if ids is not None:
            self._positions = self._empty(torch.int32, self._slot_count)
            self._tiles = self._empty(torch.int32, self._slot_count // kernels.TILE_ROWS + layer.experts, 3)
            self._tile_count = self._empty(torch.int32, 1)
        self._slots = SLOTS.pack(address(ids), address(self._positions), self._slot_count, self._top_k, layer.experts)
        if ids is not None:
            results = map(pointer, (self._positions, self._tiles, self._tile_count))
            self._launch(kernels.sort_slots(layer.experts), 1, self._slots, *results)

    def project(self, layer: Storage, x: torch.Tensor) -> None:
        """`x` is [rows, inputs] or [rows, parts, inputs]."""
        part_bytes = 2 * self._slot_count * layer.inputs
        together = layer.parts if layer.parts * part_bytes <= TOGETHER_BYTES else 1
        activations, (scales, values) = self._empty(torch.uint8, together, part_bytes), self._room_for_products(layer)
        kernel, strides = kernels.rows_in(layer.inputs, self._top_k), (x.stride(0), x.stride(1) if x.dim() == 3 else 0)
        blocks = together * divide_up(self._rows, kernels.rows_together(layer.inputs))
        for first in range(0, layer.parts, together):
            projection = _projection(layer, activations.data_ptr() - first * part_bytes, scales, values)
            self._launch(
                kernel, blocks, pointer(x), *map(INT.pack, (*strides, first, together)), projection, self._slots
            )
            self._multiply(layer, projection, range(first, first + together))
        self._products = Products(projection, layer.outputs, scales, values)

    def project_swiglu(self, layer: Storage, limit: float) -> None:
        """After gate and up, whose products give way before those of `layer` are allocated."""
        activations = self._empty(torch.int16, self._slot_count, layer.inputs)
        scales = self._empty(torch.int64, self._slot_count)
        blocks = divide_up(self._slot_count, kernels.rows_together(layer.inputs))
        arguments = (
            self._products.projection,
            FLOAT.pack(limit),
            _projection(layer, activations.data_ptr(), scales, None),
        )
        self._launch(kernels.rows_swiglu(layer.inputs), blocks, *arguments, self._slots)
        del self._products
        values = self._empty(torch.float16, self._slot_count, layer.outputs)
        self._multiply(layer, projection := _projection(layer, activations.data_ptr(), scales, values), range(1))
        self._products = Products(projection, layer.outputs, scales, values)

    def finish(self, weights: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        out = self._empty(dtype, self._rows, self._products.outputs)
        kernel = kernels.rows_out(self._top_k, dtype == torch.float32)
        blocks = divide_up(out.numel() // BLOCK * kernels.LANES_OF_A_BLOCK, kernel.threads)
        self._launch(kernel, blocks, self._products.projection, self._slots, pointer(weights), pointer(out))
        return out

    def _multiply(self, layer: Storage, projection: bytes, parts: range) -> None:
        for trellis in (each for each in layer.trellises if each.spans[1].of(parts)):
            kernel, width, height = kernels.prefill(trellis.bits, layer.codebook), SPAN_BLOCKS, kernels.TILE_ROWS
            blocks = jit.multiprocessors(self._device)
            if self._tiles is None:
                counts = tuple((width, len(spans.of(parts))) for width, spans in trellis.spans.items())
                width, height = _dense_job(self._rows, counts, blocks)
            table, own = trellis.spans[width].table, trellis.spans[width].of(parts)
            first = table.data_ptr() + 4 * table.stride(0) * own.start
            schedule = SCHEDULE.pack(address(self._tiles), address(self._tile_count), first, len(own), height)
            self._launch(kernel, blocks, projection, packed(trellis), self._slots, schedule)

    def _room_for_products(self, layer: Storage) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self._empty(torch.int64, self._slot_count, layer.parts)
        return scales, self._empty(torch.float16, self._slot_count, layer.outputs)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


def _projection(layer: Storage, activations: int, scales: torch.Tensor, values: torch.Tensor | None) -> bytes:
    """`activations` is where those of the first part would be."""
    tables = map(address, (layer.suh, layer.svh, layer.part_of_block))
    sizes = layer.inputs, layer.outputs, layer.parts
    return PROJECTION.pack(*tables, activations, address(scales), address(values), *sizes)


@lru_cache(maxsize=1024)
def _dense_job(rows: int, spans_by_width: tuple[tuple[int, int], ...], blocks: int) -> tuple[int, int]:
    """The width of span and the height of tile with which the busiest thread block ends soonest."""
    _, width, height = min(
        (
            divide_up(spans * divide_up(rows, height), blocks) * (height + UNPACKING_IN_ROWS) * SPAN_TIMES[width],
            width,
            height,
        )
        for width, spans in spans_by_width
        for height in range(kernels.ROW_GRAIN, kernels.TILE_ROWS + 1, kernels.ROW_GRAIN)
    )
    return width, height
