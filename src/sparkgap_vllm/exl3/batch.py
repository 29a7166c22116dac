"""One call's way through the kernels. All scratch memory belongs to the call, so streams share none."""

from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit, kernels
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.kernels import Arithmetic, divide_up
from sparkgap_vllm.exl3.storage import Storage, Trellis

DECODE_ROWS = 64
UNPACKING_IN_ROWS = 64  # in prefill, unpacking a weight costs as much as multiplying this many rows by it


# These two mirror the structs of the same names in cuda/layout.cuh.
class Slots(NamedTuple):
    ids: torch.Tensor | None
    positions: torch.Tensor | None
    total: int
    top_k: int
    experts: int


class Projection(NamedTuple):
    suh: torch.Tensor
    svh: torch.Tensor
    part_of_block: torch.Tensor
    activations: torch.Tensor | None
    scales: torch.Tensor
    products: torch.Tensor
    inputs: int
    outputs: int
    parts: int


class Batch:
    """Rows on their way through a layer; for experts, `ids` says where each goes."""

    def __init__(self, layer: Storage, rows: int, ids: torch.Tensor | None = None) -> None:
        self.device, self.rows = layer.device, rows
        top_k = 1 if ids is None else ids.shape[1]
        self.slots = Slots(ids, None, rows * top_k, top_k, layer.experts)
        self.decodes = rows <= DECODE_ROWS and self.slots.total <= kernels.MAX_DECODE_SLOTS
        self.arithmetic = Arithmetic.for_decode(layer.codebook) if self.decodes else Arithmetic.PREFILL
        self.tile_rows = kernels.prefill_tile_rows(self.slots.total / layer.experts)
        self.tiles: torch.Tensor | None = None
        self.tile_count: torch.Tensor | None = None
        if ids is not None and not self.decodes:
            self._sort_by_expert()

    def project(self, layer: Storage, x: torch.Tensor) -> Projection:
        """`x` is [rows, parts, inputs]."""
        to = self._scratch(layer)
        kernel = kernels.rotate_inputs(self.arithmetic, layer.inputs, layer.parts)
        jit.launch(kernel, self.device, self._row_blocks(kernel, to), x, x.stride(0), x.stride(1), to, self.slots)
        return self._multiply(layer, to)

    def project_swiglu(self, layer: Storage, gate_up: Projection, limit: float) -> Projection:
        to = self._scratch(layer)
        kernel = kernels.rotate_swiglu(self.arithmetic, layer.inputs)
        jit.launch(kernel, self.device, self._row_blocks(kernel, to), gate_up, to, self.slots, float(limit))
        return self._multiply(layer, to)

    def finish(self, projection: Projection, weights: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        out = self._empty(dtype, self.rows, projection.outputs)
        kernel = kernels.rotate_outputs(self.arithmetic, self.slots.top_k, dtype == torch.float32)
        blocks = self.rows * divide_up(
            projection.outputs // BLOCK, kernels.output_quads(self.arithmetic, self.slots.top_k)
        )
        jit.launch(kernel, self.device, blocks, projection, self.slots, weights, out)
        return out

    def _sort_by_expert(self) -> None:
        slots = self.slots
        positions = self._empty(torch.int32, slots.total)
        self.tiles = self._empty(torch.int32, slots.total // self.tile_rows + slots.experts, 3)
        self.tile_count = self._empty(torch.int32, 1)
        kernel = kernels.sort_slots(slots.experts, self.tile_rows)
        jit.launch(kernel, self.device, 1, slots, positions, self.tiles, self.tile_count)
        self.slots = slots._replace(positions=positions)

    def _scratch(self, layer: Storage) -> Projection:
        return Projection(
            layer.suh,
            layer.svh,
            layer.part_of_block,
            activations=self._empty(torch.int16, layer.parts, self.slots.total, layer.inputs),
            scales=self._empty(torch.int64, self.slots.total, layer.parts),
            products=self._empty(torch.int32 if self.decodes else torch.float16, self.slots.total, layer.outputs),
            inputs=layer.inputs,
            outputs=layer.outputs,
            parts=layer.parts,
        )

    def _row_blocks(self, kernel: jit.Kernel, to: Projection) -> int:
        """A thread block for each part of each slot, or more if those would be slow to clear the products."""
        clearing = min(to.products.nbytes // (32 * kernel.threads), jit.multiprocessors(self.device))
        return max(self.slots.total * to.parts, clearing)

    def _multiply(self, layer: Storage, projection: Projection) -> Projection:
        for trellis in layer.trellises:
            (self._decode if self.decodes else self._prefill)(layer, trellis, projection)
        return projection._replace(activations=None)  # frees them, a gigabyte in a long prefill

    def _decode(self, layer: Storage, trellis: Trellis, projection: Projection) -> None:
        kernel = kernels.decode(trellis.bits, layer.codebook, self.rows, routed=self.slots.ids is not None)
        blocks = jit.resident_blocks(kernel, self.device)
        jit.launch(kernel, self.device, blocks, projection, _fields(trellis), self.slots)

    def _prefill(self, layer: Storage, trellis: Trellis, projection: Projection) -> None:
        kernel = kernels.prefill(trellis.bits, layer.codebook, self.tile_rows)
        blocks = jit.resident_blocks(kernel, self.device)
        spans = len(trellis.spans)
        schedule = (self.tiles, self.tile_count, trellis.spans, spans, self._dense_tile_rows(spans, blocks))
        jit.launch(kernel, self.device, blocks, projection, _fields(trellis), self.slots, schedule)

    def _dense_tile_rows(self, spans: int, blocks: int) -> int:
        """The height of tile with which the busiest thread block ends soonest."""

        def time(height: int) -> int:
            return divide_up(spans * divide_up(self.rows, height), blocks) * (height + UNPACKING_IN_ROWS)

        return min(range(kernels.ROW_GRAIN, self.tile_rows + 1, kernels.ROW_GRAIN), key=time)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _fields(trellis: Trellis) -> jit.Argument:
    return trellis.panels, trellis.index_of_expert, trellis.first_block, trellis.blocks
