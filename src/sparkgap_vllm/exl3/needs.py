"""Every kernel that a layer can launch, at any number of rows. It takes only shapes, so no weight need be loaded."""

from collections.abc import Iterator, Sequence

from sparkgap_vllm.exl3 import kernels
from sparkgap_vllm.exl3.format import Spec
from sparkgap_vllm.exl3.jit import Kernel
from sparkgap_vllm.exl3.kernels import DECODE_ROWS, Arithmetic

ROW_COUNTS = range(1, DECODE_ROWS + 1)


def linear_kernels(parts: Sequence[Spec]) -> set[Kernel]:
    """Those of `Linear(parts)`."""
    first, arithmetic = parts[0], Arithmetic.of(parts[0].codebook)
    needed = {kernels.rotate_inputs(arithmetic, first.inputs, len(parts)), kernels.rows_in(first.inputs, 1)}
    for bits in {part.bits for part in parts}:
        needed |= {kernels.decode(bits, first.codebook, rows, False) for rows in ROW_COUNTS}
        needed |= {kernels.prefill(bits, first.codebook), kernels.unpack(bits, first.codebook)}
    return needed | set(_output_kernels(arithmetic, 1))


def experts_kernels(specs: Sequence[tuple[Spec, Spec, Spec]], top_k: int) -> set[Kernel]:
    """Those of `Experts(specs)`, when each row goes to `top_k` experts."""
    gate, _, down = specs[0]
    widths, arithmetic = {spec.bits for expert in specs for spec in expert}, Arithmetic.of(gate.codebook)
    needed = {kernels.rotate_inputs(arithmetic, gate.inputs, 2), kernels.rotate_swiglu(arithmetic, down.inputs)}
    needed |= {kernels.rows_in(gate.inputs, top_k), kernels.rows_swiglu(down.inputs), kernels.sort_slots(len(specs))}
    for bits in widths:
        needed |= {kernels.decode(bits, gate.codebook, n, True) for n in ROW_COUNTS if kernels.decodes(n, top_k)}
        needed.add(kernels.prefill(bits, gate.codebook))
    return needed | set(_output_kernels(arithmetic, top_k))


def _output_kernels(arithmetic: Arithmetic, top_k: int) -> Iterator[Kernel]:
    for float32 in (False, True):
        yield kernels.rotate_outputs(arithmetic, top_k, float32)
        yield kernels.rows_out(top_k, float32)
