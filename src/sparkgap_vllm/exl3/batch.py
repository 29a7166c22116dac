"""One call's way through the kernels. All scratch memory belongs to the call, so streams share none."""

from functools import lru_cache
from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit, kernels
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.kernels import Arithmetic, divide_up
from sparkgap_vllm.exl3.storage import Storage, Trellis

UNPACKING_IN_ROWS = 64  # in prefill, unpacking a weight costs as much as multiplying this many rows by it

# The kernels' arguments. The structs mirror those of the same names in the CUDA sources.
POINTER, INT, FLOAT = Struct("P"), Struct("i"), Struct("f")
SLOTS, PROJECTION, TRELLIS, SCHEDULE = Struct("2P3i0P"), Struct("6P3i0P"), Struct("2P2i"), Struct("3P2i")


class Products(NamedTuple):
    """What a multiplication leaves. Holding this keeps its memory."""

    projection: bytes
    outputs: int
    scales: torch.Tensor
    values: torch.Tensor


class Rotated(NamedTuple):
    """Activations that wait to be multiplied by a layer, and the room for the products."""

    layer: Storage
    activations: torch.Tensor
    products: Products


class Batch:
    """Rows on their way through a layer; for experts, `ids` says where each goes."""

    def __init__(self, layer: Storage, rows: int, ids: torch.Tensor | None = None) -> None:
        self.device, self.rows, self.ids = layer.device, rows, ids
        self.launch = jit.Stream(self.device).launch
        self.top_k = 1 if ids is None else ids.shape[1]
        self.slot_count = rows * self.top_k
        self.slots = SLOTS.pack(_address(ids), 0, self.slot_count, self.top_k, layer.experts)
        self.arithmetic = Arithmetic.of(layer.codebook, rows, self.top_k)
        self.decodes = self.arithmetic is not Arithmetic.PREFILL
        self.tile_rows = kernels.prefill_tile_rows(self.slot_count / layer.experts)
        self.tiles: torch.Tensor | None = None
        self.tile_count: torch.Tensor | None = None
        if ids is not None and not self.decodes:
            self._sort_by_expert(ids, layer.experts)

    def project(self, layer: Storage, x: torch.Tensor) -> Products:
        """`x` is [rows, inputs] or [rows, parts, inputs]."""
        kernel = kernels.rotate_inputs(self.arithmetic, layer.inputs, layer.parts)
        part_stride = x.stride(1) if x.dim() == 3 else 0
        return self.multiply(self.rotate(layer, kernel, pointer(x), INT.pack(x.stride(0)), INT.pack(part_stride)))

    def project_swiglu(self, layer: Storage, gate_up: Products, limit: float) -> Products:
        kernel = kernels.rotate_swiglu(self.arithmetic, layer.inputs)
        return self.multiply(self.rotate(layer, kernel, gate_up.projection, FLOAT.pack(limit)))

    def finish(self, products: Products, weights: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        out = self._empty(dtype, self.rows, products.outputs)
        kernel = kernels.rotate_outputs(self.arithmetic, self.top_k, dtype == torch.float32)
        blocks = self.rows * divide_up(products.outputs // BLOCK, kernels.output_quads(self.arithmetic, self.top_k))
        self.launch(kernel, blocks, products.projection, self.slots, pointer(weights), pointer(out))
        return out

    def _sort_by_expert(self, ids: torch.Tensor, experts: int) -> None:
        self.positions = self._empty(torch.int32, self.slot_count)
        self.tiles = self._empty(torch.int32, self.slot_count // self.tile_rows + experts, 3)
        self.tile_count = self._empty(torch.int32, 1)
        results = map(pointer, (self.positions, self.tiles, self.tile_count))
        self.launch(kernels.sort_slots(experts, self.tile_rows), 1, self.slots, *results)
        self.slots = SLOTS.pack(ids.data_ptr(), self.positions.data_ptr(), self.slot_count, self.top_k, experts)

    def rotate(self, layer: Storage, rotation: jit.Kernel, *source: bytes, blocks: int = 0) -> Rotated:
        """`rotation` makes the activations from its `source`. Let them go soon: a long prefill's take a gigabyte."""
        activations = self._empty(torch.int16, layer.parts, self.slot_count, layer.inputs)
        scales = self._empty(torch.int64, self.slot_count, layer.parts)
        values = self._empty(torch.int32 if self.decodes else torch.float16, self.slot_count, layer.outputs)
        tensors = layer.suh, layer.svh, layer.part_of_block, activations, scales, values
        projection = PROJECTION.pack(*map(torch.Tensor.data_ptr, tensors), layer.inputs, layer.outputs, layer.parts)
        # A thread block for each part of each slot, or more if those would be slow to clear the products.
        clearing = min(values.nbytes // (32 * rotation.threads), jit.multiprocessors(self.device))
        self.launch(rotation, max(self.slot_count * layer.parts, blocks, clearing), *source, projection, self.slots)
        return Rotated(layer, activations, Products(projection, layer.outputs, scales, values))

    def multiply(self, rotated: Rotated) -> Products:
        layer, _, products = rotated
        for trellis in layer.trellises:
            (self._decode if self.decodes else self._prefill)(layer, trellis, products.projection)
        return products

    def _decode(self, layer: Storage, trellis: Trellis, projection: bytes) -> None:
        kernel = kernels.decode(trellis.bits, layer.codebook, self.rows, self.ids is not None)
        self.launch(kernel, jit.resident_blocks(kernel, self.device), projection, _packed(trellis), self.slots)

    def _prefill(self, layer: Storage, trellis: Trellis, projection: bytes) -> None:
        kernel = kernels.prefill(trellis.bits, layer.codebook, self.tile_rows)
        blocks, spans = jit.resident_blocks(kernel, self.device), trellis.spans.shape[0]
        height = _dense_tile_rows(self.rows, self.tile_rows, spans, blocks)
        schedule = SCHEDULE.pack(*map(_address, (self.tiles, self.tile_count, trellis.spans)), spans, height)
        self.launch(kernel, blocks, projection, _packed(trellis), self.slots, schedule)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


@lru_cache(maxsize=1024)
def _dense_tile_rows(rows: int, most: int, spans: int, blocks: int) -> int:
    """The height of tile with which the busiest thread block ends soonest."""

    def time(height: int) -> int:
        return divide_up(spans * divide_up(rows, height), blocks) * (height + UNPACKING_IN_ROWS)

    return min(range(kernels.ROW_GRAIN, most + 1, kernels.ROW_GRAIN), key=time)


def _packed(trellis: Trellis) -> bytes:
    return TRELLIS.pack(
        trellis.panels.data_ptr(), _address(trellis.index_of_expert), trellis.first_block, trellis.blocks
    )


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pointer(tensor: torch.Tensor | None) -> bytes:
    return POINTER.pack(_address(tensor))
