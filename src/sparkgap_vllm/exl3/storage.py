"""EXL3 matrices in GPU memory, in the order in which the kernels read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from sparkgap_vllm.exl3.format import BLOCK, TILE, Matrix, Spec

PANEL_INPUTS = 64
SPAN_BLOCKS = 2  # blocks of outputs that share one copy of the activations in prefill
MAX_INPUTS = 32768  # decode's rounding error grows with the length of a row


class Spans(NamedTuple):
    table: torch.Tensor  # I32 [spans, 3]: part, first block, blocks
    before: tuple[int, ...]  # how many come before each of the layer's parts, and then how many in all

    def of(self, parts: range) -> range:
        return range(self.before[parts.start], self.before[parts.stop])


@dataclass(frozen=True, eq=False)
class Trellis:
    """The packed bits of matrices that have one width, which one launch multiplies."""

    bits: float
    panels: torch.Tensor  # I32 [experts of this width, blocks, steps, words of a tile, output tiles, input tiles]
    index_of_expert: torch.Tensor | None  # -1 for an expert of another width; None when there is none
    first_block: int
    spans: dict[int, Spans]  # by the most blocks in one

    @property
    def blocks(self) -> int:
        return self.panels.shape[1]


class Storage:
    """A matrix for every part of every expert. Parts lie side by side; a dense layer is one expert."""

    def __init__(self, specs: Sequence[Sequence[Spec]], device: torch.device) -> None:
        _check_alike(specs)
        self.specs, self.experts, self.parts = specs, len(specs), len(specs[0])
        self.inputs, self.codebook = specs[0][0].inputs, specs[0][0].codebook
        self._part_blocks = [spec.outputs // BLOCK for spec in specs[0]]
        self._first_blocks = [0, *accumulate(self._part_blocks)]
        self.outputs = BLOCK * self._first_blocks[-1]
        self.suh = torch.empty(self.experts, self.parts, self.inputs, dtype=torch.float16, device=device)
        self.svh = torch.empty(self.experts, self.outputs, dtype=torch.float16, device=device)
        self.device = self.suh.device
        self.part_of_block = self._table([part for part, blocks in enumerate(self._part_blocks) for _ in range(blocks)])
        self.unloaded: dict[tuple[int, int], torch.Tensor] = {}  # (expert, part): where its bits belong

        widths = [[expert[part].bits for expert in specs] for part in range(self.parts)]
        together = all(column == widths[0] for column in widths)
        runs = [range(self.parts)] if together else [range(part, part + 1) for part in range(self.parts)]
        self.trellises = [self._allocate(parts, bits) for parts in runs for bits in sorted(set(widths[parts.start]))]

    def load(self, expert: int, part: int, matrix: Matrix) -> None:
        if (expert, part) not in self.unloaded:
            raise ValueError(f"Part {part} of expert {expert} is not in this layer, or is loaded already.")
        if matrix.spec != self.specs[expert][part]:
            raise ValueError(f"This layer was made for a matrix of {self.specs[expert][part]}, not {matrix.spec}.")
        panels = self.unloaded.pop((expert, part))
        blocks, steps, words, output_tiles, input_tiles = panels.shape
        tiles = matrix.trellis.to(self.device).contiguous().view(torch.int32)
        panels.copy_(tiles.view(steps, input_tiles, blocks, output_tiles, words).permute(2, 0, 4, 3, 1))
        self.suh[expert, part] = matrix.suh
        self.svh[expert, BLOCK * self._first_blocks[part] : BLOCK * self._first_blocks[part + 1]] = matrix.svh
        if not self.unloaded and self.device.type == "cuda":
            # The kernels fetch weights without waiting for the work ahead of them in the stream.
            torch.cuda.synchronize(self.device)

    def _allocate(self, parts: range, bits: float) -> Trellis:
        members = [expert for expert, specs in enumerate(self.specs) if specs[parts.start].bits == bits]
        first_block = self._first_blocks[parts.start]
        bounds = {
            part: (self._first_blocks[part] - first_block, self._first_blocks[part + 1] - first_block) for part in parts
        }
        panel = (round(8 * bits), BLOCK // TILE, PANEL_INPUTS // TILE)
        shape = (len(members), self._first_blocks[parts.stop] - first_block, self.inputs // PANEL_INPUTS, *panel)
        panels = torch.empty(shape, dtype=torch.int32, device=self.device)
        indices = [-1] * self.experts
        for index, expert in enumerate(members):
            indices[expert] = index
            self.unloaded |= {(expert, part): panels[index, start:stop] for part, (start, stop) in bounds.items()}
        index_of_expert = self._table(indices) if len(members) < self.experts else None
        spans = {width: self._spans(bounds, width) for width in (SPAN_BLOCKS, 1)}
        return Trellis(bits, panels, index_of_expert, first_block, spans)

    def _spans(self, bounds: dict[int, tuple[int, int]], width: int) -> Spans:
        spans = [
            [part, first, min(width, stop - first)]
            for part, (start, stop) in bounds.items()
            for first in range(start, stop, width)
        ]
        return Spans(self._table(spans), tuple(sum(span[0] < part for span in spans) for part in range(self.parts + 1)))

    def _table(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _check_alike(specs: Sequence[Sequence[Spec]]) -> None:
    if not specs or not specs[0]:
        raise ValueError("An EXL3 layer needs at least one matrix.")
    first = specs[0][0]
    if first.inputs > MAX_INPUTS:
        raise ValueError(f"The EXL3 kernels take at most {MAX_INPUTS} inputs, not {first.inputs}.")
    for expert in specs:
        for spec, sibling in zip(expert, specs[0], strict=True):
            if (spec.inputs, spec.outputs, spec.codebook) != (first.inputs, sibling.outputs, first.codebook):
                raise ValueError(
                    f"A matrix of {spec} cannot share a layer with one of {first}: "
                    "parts need the same inputs and codebook, and experts the same shapes."
                )
