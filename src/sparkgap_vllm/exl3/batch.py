"""A decode call's way through the kernels. All scratch memory belongs to the call, so streams share none."""

from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit, kernels
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.kernels import Arithmetic
from sparkgap_vllm.exl3.storage import Storage, Trellis

# The kernels' arguments. The structs mirror those of the same names in the CUDA sources.
POINTER, INT, FLOAT = Struct("P"), Struct("i"), Struct("f")
SLOTS, PROJECTION, TRELLIS = Struct("2P3i0P"), Struct("6P3i0P"), Struct("2P2i")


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
        self.slots = SLOTS.pack(address(ids), 0, self.slot_count, self.top_k, layer.experts)
        self.arithmetic = Arithmetic.of(layer.codebook)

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
        blocks = self.rows * products.outputs // BLOCK
        self.launch(kernel, blocks, products.projection, self.slots, pointer(weights), pointer(out))
        return out

    def rotate(self, layer: Storage, rotation: jit.Kernel, *source: bytes, blocks: int = 0) -> Rotated:
        """`rotation` makes the activations from its `source`."""
        rotated = self.room_for(layer)
        # A thread block for each part of each slot, or more if those would be slow to clear the products.
        clearing = min(rotated.products.values.nbytes // (32 * rotation.threads), jit.multiprocessors(self.device))
        blocks = max(self.slot_count * layer.parts, blocks, clearing)
        self.launch(rotation, blocks, *source, rotated.products.projection, self.slots)
        return rotated

    def room_for(self, layer: Storage) -> Rotated:
        activations = self._empty(torch.int16, layer.parts, self.slot_count, layer.inputs)
        scales = self._empty(torch.int64, self.slot_count, layer.parts)
        values = self._empty(torch.int32, self.slot_count, layer.outputs)
        tensors = layer.suh, layer.svh, layer.part_of_block, activations, scales, values
        projection = PROJECTION.pack(*map(torch.Tensor.data_ptr, tensors), layer.inputs, layer.outputs, layer.parts)
        return Rotated(layer, activations, Products(projection, layer.outputs, scales, values))

    def multiply(self, rotated: Rotated, at_once: bool = False) -> Products:
        """If another multiplication was queued since the rotation, this one may start `at_once`, as that one ends."""
        layer, _, products = rotated
        for trellis in layer.trellises:
            self._decode(layer, trellis, products.projection, at_once)
            at_once = True
        return products

    def _decode(self, layer: Storage, trellis: Trellis, projection: bytes, at_once: bool) -> None:
        kernel = kernels.decode(trellis.bits, layer.codebook, self.rows, self.ids is not None)
        arguments = projection, packed(trellis), self.slots, INT.pack(at_once)
        self.launch(kernel, jit.resident_blocks(kernel, self.device), *arguments)

    def _empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def packed(trellis: Trellis) -> bytes:
    return TRELLIS.pack(
        trellis.panels.data_ptr(), address(trellis.index_of_expert), trellis.first_block, trellis.blocks
    )


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pointer(tensor: torch.Tensor | None) -> bytes:
    return POINTER.pack(address(tensor))
