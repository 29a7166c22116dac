"""EXL3 layers on a GPU: made from the shapes in a checkpoint's headers, loaded matrix by matrix, then called."""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from sparkgap_vllm.exl3 import kernels, unpacked
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.exl3.format import Matrix, Spec
from sparkgap_vllm.exl3.prefill import Prefill
from sparkgap_vllm.exl3.storage import Storage

MAX_TOP_K = 32

Role = Literal["gate", "up", "down"]


class Linear:
    """One matrix, or several with their outputs side by side. Each part keeps its own scales and width.

    Without `unpacks`, even a long prefill multiplies by the packed bits, which is slower and rounds less.
    """

    def __init__(self, parts: Sequence[Spec], device: torch.device | str = "cuda", *, unpacks: bool = True) -> None:
        self.storage, self.unpacks = Storage([parts], torch.device(device)), unpacks

    def load(self, part: int, matrix: Matrix) -> None:
        """Copies the matrix in, from any device, and keeps no reference to it."""
        self.storage.load(0, part, matrix)

    def __call__(self, x: torch.Tensor, out_dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """`x` is [rows, inputs] for parts that share their input, or [rows, parts, inputs]. Gives [rows, outputs]."""
        layer = self.storage
        x = _activations(x, layer, out_dtype)
        if not (rows := x.shape[0]):
            return x.new_empty(0, layer.outputs, dtype=out_dtype)
        with torch.cuda.device(x.get_device()):
            if self.unpacks and unpacked.suits(layer, x):
                return unpacked.multiply(layer, x, out_dtype)
            if kernels.decodes(rows):
                batch = Batch(layer, rows)
                return batch.finish(batch.project(layer, x), None, out_dtype)
            prefill = Prefill(layer, rows)
            prefill.project(layer, x)
            return prefill.finish(None, out_dtype)


class Experts:
    """Routed SwiGLU experts. `specs` has each expert's gate, up and down; their widths may all differ."""

    def __init__(
        self,
        specs: Sequence[tuple[Spec, Spec, Spec]],
        swiglu_limit: float = math.inf,
        device: torch.device | str = "cuda",
    ) -> None:
        if not swiglu_limit > 0:
            raise ValueError(f"swiglu_limit must be positive, not {swiglu_limit}. Leave it out for no limit.")
        for gate, up, down in specs:
            fits = gate.outputs == up.outputs == down.inputs and gate.inputs == down.outputs
            if not fits or gate.codebook is not down.codebook:
                raise ValueError(f"These do not make an expert: gate {gate}, up {up}, down {down}.")
        self._swiglu_limit = swiglu_limit
        self._gate_up = Storage([(gate, up) for gate, up, _ in specs], torch.device(device))
        self._down = Storage([(down,) for _, _, down in specs], torch.device(device))

    def load(self, expert: int, role: Role, matrix: Matrix) -> None:
        """Copies the matrix in, from any device, and keeps no reference to it."""
        layer, part = {"gate": (self._gate_up, 0), "up": (self._gate_up, 1), "down": (self._down, 0)}[role]
        layer.load(expert, part, matrix)

    def __call__(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        expert_weights: torch.Tensor,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> torch.Tensor:
        """Each row's weighted sum over its experts. Ids and weights are [rows, top k]; an id not held here adds 0."""
        x = _activations(x, self._gate_up, out_dtype)
        _check_loaded(self._down)
        for name, routing in (("expert_ids", expert_ids), ("expert_weights", expert_weights)):
            if routing.shape != (len(x), expert_ids.shape[-1]) or routing.device != x.device:
                found = f"{tuple(routing.shape)} on {routing.device}"
                raise ValueError(f"{name} must be [{len(x)} rows, top k] on {x.device}, not {found}.")
        if expert_ids.shape[1] > MAX_TOP_K:
            raise ValueError(f"A row may go to {MAX_TOP_K} experts at most, not {expert_ids.shape[1]}.")
        if expert_ids.numel() == 0:
            return x.new_zeros(len(x), self._down.outputs, dtype=out_dtype)
        ids, weights = expert_ids.int().contiguous(), expert_weights.float().contiguous()
        with torch.cuda.device(x.get_device()):
            if kernels.decodes(*ids.shape):
                batch = Batch(self._gate_up, len(x), ids)
                down = batch.project_swiglu(self._down, batch.project(self._gate_up, x), self._swiglu_limit)
                return batch.finish(down, weights, out_dtype)
            prefill = Prefill(self._gate_up, len(x), ids)
            prefill.project(self._gate_up, x)
            prefill.project_swiglu(self._down, self._swiglu_limit)
            return prefill.finish(weights, out_dtype)

    @property
    def storages(self) -> tuple[Storage, Storage]:
        """Of the gates and ups, and of the downs."""
        return self._gate_up, self._down


def _activations(x: torch.Tensor, layer: Storage, out_dtype: torch.dtype) -> torch.Tensor:
    """`x`, copied only if the kernels could not read it eight values at a time."""
    _check_loaded(layer)
    shapes = ((layer.inputs,), (layer.parts, layer.inputs))
    if x.shape[1:] not in shapes or x.dtype != torch.bfloat16 or x.device != layer.device:
        raise ValueError(
            f"This layer takes BF16 rows of {layer.inputs} values on {layer.device}, "
            f"not {x.dtype} {tuple(x.shape)} on {x.device}."
        )
    if out_dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"An EXL3 layer gives BF16 or F32, not {out_dtype}.")
    *outer_strides, channel_stride = x.stride()
    if channel_stride != 1 or x.data_ptr() % 16 or any(stride % 8 for stride in outer_strides):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _check_loaded(layer: Storage) -> None:
    if layer.unloaded:
        expert, part = min(layer.unloaded)
        raise RuntimeError(
            f"{len(layer.unloaded)} of this layer's matrices were never loaded, "
            f"among them part {part} of expert {expert} ({layer.specs[expert][part]})."
        )
