"""An EXL3 matrix as a checkpoint stores it, and how tensor parallelism may cut it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Protocol, Self

import torch

TILE = 16
BLOCK = 128  # channels that one Hadamard rotation mixes

WHOLE_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8)
HALF_WIDTHS = (1.5, 2.5, 3.5)


class Codebook(Enum):
    THREE_INST = "3inst"
    MCG = "mcg"
    MUL1 = "mul1"

    @classmethod
    def of(cls, prefix: str, names: Collection[str]) -> "Codebook":
        """The codebook of the matrix `prefix`, which a checkpoint marks with one more tensor beside it."""
        return next((book for book in (cls.MUL1, cls.MCG) if f"{prefix}.{book.value}" in names), cls.THREE_INST)

    @property
    def widths(self) -> tuple[float, ...]:
        return WHOLE_WIDTHS + HALF_WIDTHS if self is Codebook.MUL1 else WHOLE_WIDTHS


class Shaped(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Spec:
    """What a checkpoint's headers say about a matrix."""

    inputs: int
    outputs: int
    bits: float
    codebook: Codebook

    def __post_init__(self) -> None:
        if any(size <= 0 or size % BLOCK for size in (self.inputs, self.outputs)):
            raise ValueError(f"An EXL3 matrix has sides that are multiples of {BLOCK}, not {self}.")
        if self.bits not in self.codebook.widths:
            widths = ", ".join(f"{bits:g}" for bits in sorted(self.codebook.widths))
            raise ValueError(f"The {self.codebook.value} codebook has widths of {widths} bits, not {self.bits:g}.")

    def __str__(self) -> str:
        return f"{self.inputs} x {self.outputs} at {self.bits:g} bits ({self.codebook.value})"

    @classmethod
    def of(cls, trellis_shape: tuple[int, ...], codebook: Codebook) -> Self:
        if len(trellis_shape) != 3:
            raise ValueError(f"An EXL3 trellis has three axes, not the shape {tuple(trellis_shape)}.")
        input_tiles, output_tiles, words = trellis_shape
        return cls(input_tiles * TILE, output_tiles * TILE, words / TILE, codebook)

    @property
    def trellis_shape(self) -> tuple[int, int, int]:
        return self.inputs // TILE, self.outputs // TILE, round(TILE * self.bits)

    def check_tensors(self, trellis: Shaped, suh: Shaped, svh: Shaped) -> None:
        for name, tensor, dtype, shape in (
            ("trellis", trellis, torch.int16, self.trellis_shape),
            ("suh", suh, torch.float16, (self.inputs,)),
            ("svh", svh, torch.float16, (self.outputs,)),
        ):
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                found = f"{tensor.dtype} {tuple(tensor.shape)}"
                raise ValueError(f"The {name} of a matrix of {self} must be {dtype} {shape}, not {found}.")


@dataclass(frozen=True, eq=False)
class Matrix:
    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    codebook: Codebook

    def __post_init__(self) -> None:
        self.spec.check_tensors(self.trellis, self.suh, self.svh)

    @classmethod
    def read(cls, prefix: str, tensors: Mapping[str, torch.Tensor]) -> Self:
        trellis, suh, svh = (tensors[f"{prefix}.{suffix}"] for suffix in ("trellis", "suh", "svh"))
        return cls(trellis, suh, svh, Codebook.of(prefix, tensors))

    @property
    def spec(self) -> Spec:
        return Spec.of(self.trellis.shape, self.codebook)

    def cut_inputs(self, rank: int, ranks: int) -> Self:
        """A view of one rank's inputs. The ranks' products add up to the whole matrix's."""
        channels = share(self.spec.inputs, rank, ranks)
        return replace(self, trellis=self.trellis[tiles(channels)], suh=self.suh[channels])

    def cut_outputs(self, rank: int, ranks: int) -> Self:
        """A view of one rank's outputs. The ranks' products lie side by side in the whole matrix's."""
        channels = share(self.spec.outputs, rank, ranks)
        return replace(self, trellis=self.trellis[:, tiles(channels)], svh=self.svh[channels])


def check_ranks(widths: Mapping[str, int], ranks: int, wholes: Mapping[str, int] | None = None) -> None:
    """Refuses a rank count that would cut a named width inside a Hadamard block, or not divide one of `wholes`."""
    sizes = [(name, width, BLOCK) for name, width in widths.items()]
    sizes += [(name, count, 1) for name, count in (wholes or {}).items()]

    def misfits(count: int) -> list[str]:
        return [f"{name} ({size})" for name, size, grain in sizes if size % (count * grain)]

    if refused := misfits(ranks):
        most = min(size // grain for _, size, grain in sizes)
        working = [str(count) for count in range(1, most + 1) if not misfits(count)]
        raise ValueError(
            f"EXL3 weights can be cut only at multiples of {BLOCK} channels, "
            f"so {ranks} ranks cannot share {', '.join(refused)}. "
            f"Rank counts that would work: {', '.join(working) or 'none'}."
        )


def share(width: int, rank: int, ranks: int) -> slice:
    """The channels, out of `width`, that belong to a rank."""
    if not 0 <= rank < ranks:
        raise ValueError(f"There is no rank {rank} among {ranks}.")
    check_ranks({"this matrix's channels": width}, ranks)
    return slice(rank * width // ranks, (rank + 1) * width // ranks)


def tiles(channels: slice) -> slice:
    return slice(channels.start // TILE, channels.stop // TILE)
