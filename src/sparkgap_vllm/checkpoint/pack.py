"""The EXL3 matrices among a checkpoint's tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from sparkgap_vllm.checkpoint.shards import Stored
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3 import Codebook, Matrix, Spec
from sparkgap_vllm.exl3.format import tiles

SUFFIXES = ("trellis", "suh", "svh", "mul1", "mcg")


@dataclass(frozen=True, slots=True)
class Piece:
    """A matrix in the files, or one rank's share of it."""

    name: str
    trellis: Stored
    suh: Stored
    svh: Stored
    codebook: Codebook
    output_tiles: slice

    @property
    def spec(self) -> Spec:
        input_tiles, _, words = self.trellis.shape
        return Spec.of((input_tiles, self.output_tiles.stop - self.output_tiles.start, words), self.codebook)

    def cut_inputs(self, channels: slice) -> Self:
        """`channels` are whole blocks."""
        return replace(self, trellis=self.trellis.rows(tiles(channels)), suh=self.suh.rows(channels))

    def cut_outputs(self, channels: slice) -> Self:
        """`channels` are whole blocks of a piece that still has all its outputs."""
        return replace(self, output_tiles=tiles(channels), svh=self.svh.rows(channels))

    def read_scale(self) -> float:
        """The typical size of its weights, but for a factor near 1. Only the scales are read."""
        return math.prod(scales.read().float().square().mean().sqrt().item() for scales in (self.suh, self.svh))

    def read(self) -> Matrix:
        return Matrix(self.trellis.read_columns(self.output_tiles), self.suh.read(), self.svh.read(), self.codebook)


@dataclass(frozen=True)
class Pack:
    """The headers decide how each matrix is stored: packs do not agree on how `config.json` says it."""

    tensors: Mapping[str, Stored]

    def is_exl3(self, matrix: str) -> bool:
        return f"{matrix}.trellis" in self.tensors

    def is_plain(self, matrix: str) -> bool:
        return f"{matrix}.weight" in self.tensors

    def exl3_matrices(self) -> list[str]:
        return [name.removesuffix(".trellis") for name in self.tensors if name.endswith(".trellis")]

    def other_tensors(self) -> dict[str, Stored]:
        """The tensors that are no part of an EXL3 matrix. Its bias is one of these."""
        split = ((name, *name.rpartition(".")) for name in self.tensors)
        return {
            name: self.tensors[name] for name, stem, _, end in split if end not in SUFFIXES or not self.is_exl3(stem)
        }

    def piece(self, matrix: str) -> Piece:
        if f"{matrix}.signs" in self.tensors:
            raise Refusal(f"{matrix} is a quantized embedding, which the plugin cannot serve. Use another pack.")
        try:
            trellis, suh, svh = (self.tensors[f"{matrix}.{suffix}"] for suffix in SUFFIXES[:3])
            spec = Spec.of(trellis.shape, Codebook.of(matrix, self.tensors))
            spec.check_tensors(trellis, suh, svh)
        except KeyError as error:
            raise Refusal(f"the checkpoint lacks {error.args[0]}. A layer must be wholly EXL3 or not at all.") from None
        except ValueError as error:
            raise Refusal(f"{matrix} is not an EXL3 matrix. {error} Use another pack.") from None
        return Piece(matrix, trellis, suh, svh, spec.codebook, slice(0, trellis.shape[1]))
