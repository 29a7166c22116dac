"""Launches the kernels between a layer's multiplications. `batch` is that of its dense matrices; tensors are BF16."""

from struct import Struct
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3 import jit
from sparkgap_vllm.exl3.batch import FLOAT, Batch, Products, Rotated, address, pointer
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.storage import Storage
from sparkgap_vllm.fused import kernels
from sparkgap_vllm.fused.streams import Mixed

NORM, HEADS = Struct("2Pif"), Struct("3P3i0P")  # as in between.cuh


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    epsilon: float

    def into_new(self, rows: int) -> tuple[torch.Tensor, bytes]:
        out = self.weight.new_empty(rows, len(self.weight))
        return out, NORM.pack(address(self.weight), address(out), len(self.weight), self.epsilon)


def normalize_inputs(batch: Batch, x: torch.Tensor, norm: Norm, layer: Storage) -> tuple[torch.Tensor, Rotated]:
    """The normalized rows, as they are and as the layer reads them."""
    out, packed = norm.into_new(batch.rows)
    kernel = kernels.for_rows("normalize_inputs", batch.arithmetic, layer.inputs)
    return out, batch.rotate(layer, kernel, pointer(x), packed)


def normalize_latents(
    batch: Batch, latents: Products, query: Norm, key: Norm, layer: Storage, mixed: Mixed
) -> tuple[torch.Tensor, torch.Tensor, Rotated]:
    """The normalized queries and keys, and the queries as the layer reads them. Also fills the coefficients."""
    (queries, for_queries), (keys, for_keys) = query.into_new(batch.rows), key.into_new(batch.rows)
    kernel = kernels.for_rows("normalize_latents", batch.arithmetic, max(queries.shape[1], keys.shape[1]))
    arguments = latents.projection, for_queries, for_keys, mixed.sinkhorn
    return queries, keys, batch.rotate(layer, kernel, *arguments, blocks=3 * batch.rows)


class Heads(NamedTuple):
    """Attention's queries or its output, with the rotary embedding on the last channels of each head."""

    values: torch.Tensor  # [rows, heads, channels]. Heads past the matrix's are padding.
    positions: torch.Tensor  # I64 [rows]
    cos_sin: torch.Tensor  # F32 [positions, the cosines and then the sines]

    def packed(self) -> bytes:
        return HEADS.pack(*map(address, self), *self.values.shape[1:], self.cos_sin.shape[1])


def embed_queries(batch: Batch, products: Products, queries: Heads) -> None:
    """Fills the queries, and their padding with zeros."""
    rows, heads, channels = queries.values.shape
    kernel = kernels.for_rows("embed_queries", batch.arithmetic, channels)
    batch.launch(kernel, rows * heads, products.projection, batch.slots, queries.packed())


def rotate_heads(batch: Batch, heads: Heads, layer: Storage) -> Rotated:
    """Undoes the rotary embedding. Each of the layer's parts takes some of the heads."""
    return batch.rotate(layer, kernels.for_rows("rotate_heads", batch.arithmetic, layer.inputs), heads.packed())


def rotate_through(batch: Batch, products: Products, layer: Storage) -> Rotated:
    return batch.rotate(layer, kernels.for_rows("rotate_through", batch.arithmetic, layer.inputs), products.projection)


class Halfway(NamedTuple):
    """The routed experts or the shared one, between their two multiplications."""

    batch: Batch
    gate_up: Products
    down: Storage


def gate_experts(routed: Halfway, shared: Halfway, limit: float, mixed: Mixed) -> list[Rotated]:
    """SwiGLU for both, which must be equally wide. Also fills the coefficients."""
    batch, rooms, packed = routed.batch, list[Rotated](), list[bytes]()
    for each in (routed, shared):
        rooms.append(room := each.batch.room_for(each.down))
        packed.append(each.gate_up.projection + room.products.projection + each.batch.slots)
    blocks = max(2 * batch.rows + batch.slot_count, jit.multiprocessors(batch.device))  # The others only clear.
    kernel = kernels.for_rows("gate_experts", batch.arithmetic, routed.down.inputs)
    batch.launch(kernel, blocks, *packed, FLOAT.pack(limit), mixed.sinkhorn)
    return rooms


def sum_experts(batch: Batch, routed: Products, weights: torch.Tensor, shared: Products) -> torch.Tensor:
    """`batch` is that of the routed experts, whose weights are F32."""
    out = weights.new_empty(batch.rows, routed.outputs, dtype=torch.bfloat16)
    arguments = routed.projection, batch.slots, pointer(weights), shared.projection, pointer(out)
    batch.launch(kernels.sum_experts(batch.arithmetic, batch.top_k), batch.rows * routed.outputs // BLOCK, *arguments)
    return out
