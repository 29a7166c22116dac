"""A model's weights, and the tensors that each becomes in each form of checkpoint."""

import zlib
from dataclasses import dataclass
from enum import Enum

import torch

from sparkgap_vllm.engram.tables import VALUES_PER_SCALE
from sparkgap_vllm.exl3 import Codebook, Spec, reference
from sparkgap_vllm.exl3.synthetic import random_matrix

MARKERS = {Codebook.MUL1: 0x83DCD12D, Codebook.MCG: 0xCBAC1FED}
FP4_SPREAD = 3.0  # of random FP4 codes
E8M0_BIAS = 127


class Form(Enum):
    EXL3 = "exl3"
    DECODED = "decoded"  # the EXL3 form's weights in BF16, which stock vLLM can load
    NATIVE = "native"
    EXPERTS = "experts"  # EXL3 for the model's routed experts, and the rest native


@dataclass(frozen=True)
class Plain:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    spread: float = 1.0
    mean: float = 0.0
    dtype_in_exl3: torch.dtype | None = None

    def draw(self, form: Form, codebook: Codebook, device: str) -> dict[str, torch.Tensor]:
        dtype = self.dtype_in_exl3 if form in (Form.EXL3, Form.DECODED) and self.dtype_in_exl3 else self.dtype
        _seed(self.name)
        return {self.name: torch.randn(self.shape, device=device).mul_(self.spread).add_(self.mean).to(dtype)}


@dataclass(frozen=True)
class Projection:
    """It scales a random row by about `gain`. EXL3 stores one with several `slices` as that many matrices."""

    name: str
    inputs: int
    outputs: int
    bits: float
    native: torch.dtype = torch.float8_e4m3fn  # int8 holds two FP4 values
    gain: float = 1.0
    slices: int = 1

    def draw(self, form: Form, codebook: Codebook, device: str) -> dict[str, torch.Tensor]:
        _seed(self.name)
        is_routed = self.name.startswith("layers.") and ".experts." in self.name
        if form is Form.NATIVE or (form is Form.EXPERTS and not is_routed):
            return self._native(device)
        spec = Spec(self.inputs, self.outputs // self.slices, self.bits, codebook)
        names = [f"{self.name}.slice.{index}" for index in range(self.slices)] if self.slices > 1 else [self.name]
        matrices = {name: random_matrix(spec, device, self.gain) for name in names}
        if form is Form.DECODED:
            return {f"{self.name}.weight": torch.cat([reference.bf16_weight(part) for part in matrices.values()])}
        tensors: dict[str, torch.Tensor] = {}
        for name, matrix in matrices.items():
            tensors |= {f"{name}.trellis": matrix.trellis, f"{name}.suh": matrix.suh, f"{name}.svh": matrix.svh}
            if codebook in MARKERS:
                tensors[f"{name}.{codebook.value}"] = torch.tensor(MARKERS[codebook]).int()
        return tensors

    def _native(self, device: str) -> dict[str, torch.Tensor]:
        spread, blocks = self.gain * self.inputs**-0.5, self.inputs // VALUES_PER_SCALE
        if self.native is torch.int8:
            weight = torch.randint(-128, 128, (self.outputs, self.inputs // 2), dtype=torch.int8, device=device)
            scale = _scales((self.outputs, blocks), spread / FP4_SPREAD, device)
        elif self.native is torch.float8_e4m3fn:
            weight = torch.randn(self.outputs, self.inputs, device=device).to(self.native)
            scale = _scales((self.outputs // VALUES_PER_SCALE, blocks), spread, device)
        else:
            weight = torch.randn(self.outputs, self.inputs, device=device).mul_(spread)
            return {f"{self.name}.weight": weight.to(self.native)}
        return {f"{self.name}.weight": weight, f"{self.name}.scale": scale}


@dataclass(frozen=True)
class Lookup:
    """An Engram table, the same in every form."""

    name: str
    rows: int
    width: int

    def draw(self, form: Form, codebook: Codebook, device: str) -> dict[str, torch.Tensor]:
        _seed(self.name)
        return {
            f"{self.name}.weight": torch.randn(self.rows, self.width, device=device).to(torch.float8_e4m3fn),
            f"{self.name}.scale": _scales((self.rows, self.width // VALUES_PER_SCALE), 1.0, device),
        }


Weight = Plain | Projection | Lookup


def _seed(name: str) -> None:
    """A weight depends only on its name and the kind of device, so separate checkpoints can share it."""
    torch.manual_seed(zlib.crc32(name.encode()))


def _scales(shape: tuple[int, int], size: float, device: str) -> torch.Tensor:
    """Powers of two around `size`."""
    exponents = (size * (0.5 + torch.rand(shape, device=device))).log2().round() + E8M0_BIAS
    return exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
