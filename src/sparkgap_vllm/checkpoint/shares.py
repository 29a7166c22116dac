"""One rank's share of a layer's EXL3 matrices, which are padded to blocks of 128 channels and can be cut only there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from sparkgap_vllm.checkpoint.pack import Piece
from sparkgap_vllm.errors import Refusal
from sparkgap_vllm.exl3.format import BLOCK

Expert = tuple[Piece, Piece, Piece]  # gate, up and down


@dataclass(frozen=True)
class Axis:
    """A number of channels, and those of them that belong to this rank."""

    width: int
    own: slice

    @classmethod
    def split(cls, own_width: int, rank: int, ranks: int) -> "Axis":
        return cls(own_width * ranks, slice(rank * own_width, (rank + 1) * own_width))


@dataclass(frozen=True)
class DenseShare:
    """The whole blocks that hold a rank's channels. A product is linear, so a cut inside a block is exact too."""

    pieces: list[Piece]
    padding: tuple[int, int]  # zeros before and after the rank's inputs
    kept: list[slice]  # the rank's outputs, among those of the pieces side by side
    widths: list[int]  # each whole matrix's outputs, without its padding


def padded(width: int) -> int:
    return width + -width % BLOCK


def share_dense(matrices: Sequence[Piece], inputs: Axis, parts: Sequence[Axis]) -> DenseShare:
    """`parts` are the outputs of a fused layer, such as queries, keys and values. `matrices` fill them in order."""
    widths = _unpadded_widths(matrices, [part.width for part in parts])
    rows = _whole_blocks(inputs.own)
    pieces, kept, filled = [], [], 0
    for matrix, width, wanted in zip(matrices, widths, own_outputs(widths, parts), strict=True):
        _check_shape(matrix, inputs.width, width)
        for own in wanted:
            columns = _whole_blocks(own)
            pieces.append(matrix.cut_inputs(rows).cut_outputs(columns))
            kept.append(slice(filled + own.start - columns.start, filled + own.stop - columns.start))
            filled += columns.stop - columns.start
    return DenseShare(pieces, (inputs.own.start - rows.start, rows.stop - inputs.own.stop), kept, widths)


def share_experts(experts: Sequence[Expert], hidden: int, width: int, rank: int, ranks: int, turn: int) -> list[Expert]:
    """The ranks' outputs are added up, so their shares of an expert's width may differ by a block.

    `turn` counts the layers of experts before this one. The ranks take the spare blocks in turn, to even out memory.
    """
    for gate, up, down in experts:
        _check_shape(gate, hidden, width)
        _check_shape(up, hidden, width)
        _check_shape(down, width, hidden)
    if (blocks := padded(width) // BLOCK) < ranks:
        raise Refusal(
            f"EXL3 experts can be cut only at multiples of {BLOCK} channels, so {ranks} ranks cannot share "
            f"{experts[0][0].name}, which has {width}. Use a --tensor-parallel-size of at most {blocks}."
        )
    dealt = [BLOCK * ((blocks + (each + turn) % ranks) // ranks) for each in range(rank + 1)]
    own = slice(sum(dealt[:-1]), sum(dealt))
    return [(gate.cut_outputs(own), up.cut_outputs(own), down.cut_inputs(own)) for gate, up, down in experts]


def _unpadded_widths(matrices: Sequence[Piece], parts: list[int]) -> list[int]:
    """A pack does not record how much of a matrix is padding, so that must follow from the layer's parts."""
    if len(matrices) == len(parts):
        return parts
    if [matrix.name.rpartition(".")[2] for matrix in matrices] == ["gate_proj", "up_proj"]:
        return [sum(parts) // 2] * 2
    *first, last = [matrix.spec.outputs for matrix in matrices]
    if sum(first) + last > sum(parts) and not set(accumulate(first)) <= set(accumulate(parts)):
        raise Refusal(
            f"{matrices[0].name} and the matrices that vLLM fuses with it are padded to multiples of {BLOCK} outputs, "
            "and vLLM's layer does not say where each one ends. Serve this model in another format."
        )
    return [*first, sum(parts) - sum(first)]


def own_outputs(widths: Sequence[int], parts: Sequence[Axis]) -> list[list[slice]]:
    """For each matrix, the runs of its outputs that belong to the rank."""
    runs: list[list[slice]] = [[] for _ in widths]
    for part, part_start in zip(parts, accumulate((part.width for part in parts), initial=0), strict=False):
        for own, width, matrix_start in zip(runs, widths, accumulate(widths, initial=0), strict=False):
            shift = part_start - matrix_start
            # vLLM pads a vocabulary, so the last rank's share of the head reaches into the last matrix's padding.
            end = padded(width) if own is runs[-1] else width
            start, stop = max(part.own.start + shift, 0), min(part.own.stop + shift, end)
            if start < stop:
                own.append(slice(own.pop().start if own and own[-1].stop == start else start, stop))
    return runs


def _whole_blocks(channels: slice) -> slice:
    return slice(channels.start - channels.start % BLOCK, padded(channels.stop))


def _check_shape(matrix: Piece, inputs: int, outputs: int) -> None:
    spec = matrix.spec
    if (spec.inputs, spec.outputs) != (padded(inputs), padded(outputs)):
        raise Refusal(
            f"{matrix.name} is {spec}, but config.json asks for {inputs} x {outputs}. "
            "Use the config.json that came with these weights."
        )
