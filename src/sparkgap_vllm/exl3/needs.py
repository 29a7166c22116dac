"""Every kernel that a layer can launch, at any number of rows. It takes only shapes, so no weight need be loaded."""

import sys
from collections.abc import Iterator, Sequence

from sparkgap_vllm.exl3 import kernels
from sparkgap_vllm.exl3.format import Spec
from sparkgap_vllm.exl3.jit import Kernel
from sparkgap_vllm.exl3.kernels import DECODE_ROWS, Arithmetic

# Past decode only the height of a tile changes, from low to high, so the shortest and the longest prefill cover it.
ROW_COUNTS = (*range(1, DECODE_ROWS + 2), sys.maxsize)


def linear_kernels(parts: Sequence[Spec]) -> set[Kernel]:
    """Those of `Linear(parts)`."""
    first, needed = parts[0], {kernels.unpack(part.bits, part.codebook) for part in parts}
    for rows in ROW_COUNTS:
        arithmetic = Arithmetic.of(first.codebook, rows, 1)
        needed.add(kernels.rotate_inputs(arithmetic, first.inputs, len(parts)))
        if arithmetic is Arithmetic.PREFILL:
            needed.update(kernels.prefill(part.bits, part.codebook, kernels.prefill_tile_rows(rows)) for part in parts)
        else:
            needed.update(kernels.decode(part.bits, part.codebook, rows, False) for part in parts)
        needed.update(_output_kernels(arithmetic, 1))
    return needed


def experts_kernels(specs: Sequence[tuple[Spec, Spec, Spec]], top_k: int) -> set[Kernel]:
    """Those of `Experts(specs)`, when each row goes to `top_k` experts."""
    (gate, _, down), needed = specs[0], set[Kernel]()
    widths = {spec.bits for expert in specs for spec in expert}
    for rows in ROW_COUNTS:
        arithmetic = Arithmetic.of(gate.codebook, rows, top_k)
        needed.add(kernels.rotate_inputs(arithmetic, gate.inputs, 2))
        needed.add(kernels.rotate_swiglu(arithmetic, down.inputs))
        if arithmetic is Arithmetic.PREFILL:
            tile_rows = kernels.prefill_tile_rows(rows * top_k / len(specs))
            needed.add(kernels.sort_slots(len(specs), tile_rows))
            needed.update(kernels.prefill(bits, gate.codebook, tile_rows) for bits in widths)
        else:
            needed.update(kernels.decode(bits, gate.codebook, rows, True) for bits in widths)
        needed.update(_output_kernels(arithmetic, top_k))
    return needed


def _output_kernels(arithmetic: Arithmetic, top_k: int) -> Iterator[Kernel]:
    return (kernels.rotate_outputs(arithmetic, top_k, float32) for float32 in (False, True))
