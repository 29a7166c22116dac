"""A dense layer's long prefill: the matrix is unpacked to BF16 for the one call, and cuBLAS multiplies by it."""

import torch

from sparkgap_vllm.exl3 import jit, kernels
from sparkgap_vllm.exl3.batch import INT, POINTER
from sparkgap_vllm.exl3.format import BLOCK
from sparkgap_vllm.exl3.storage import Storage

# Unpacking writes 2 bytes a weight, and saves the two rotations' passes over the rows. At a GB10's bandwidth those
# are equal at about 750 rows of one of V4.1's layers. Hopper breaks even sooner.
MIN_ROWS = 1024
BAND_BYTES = 160 * 2**20  # A larger matrix, such as a head, is unpacked some outputs at a time.


def suits(layer: Storage, x: torch.Tensor) -> bool:
    """Parts that each take their own slice of `x` must make one batched product."""
    if len(x) < MIN_ROWS:
        return False
    return x.dim() == 2 or (len({spec.outputs for spec in layer.specs[0]}) == 1 and len(_bands(layer)) == 1)


def multiply(layer: Storage, x: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    """`x` is [rows, inputs] or [rows, parts, inputs]. Gives [rows, outputs]."""
    out, bands = x.new_empty(len(x), layer.outputs, dtype=out_dtype), _bands(layer)
    scratch = x.new_empty(BLOCK * len(bands[0]), layer.inputs)
    for band in bands:
        _unpack(layer, band, weight := scratch[: BLOCK * len(band)])
        if x.dim() == 2:
            torch.mm(x, weight.T, out_dtype=out_dtype, out=out[:, BLOCK * band.start : BLOCK * band.stop])
        else:
            weights, outs = weight.view(layer.parts, -1, layer.inputs), out.view(len(x), layer.parts, -1)
            torch.bmm(x.transpose(0, 1), weights.mT, out_dtype=out_dtype, out=outs.transpose(0, 1))
    return out


def _bands(layer: Storage) -> list[range]:
    """Runs of blocks of outputs."""
    blocks, step = range(layer.outputs // BLOCK), BAND_BYTES // (2 * BLOCK * layer.inputs)
    return [blocks[first : first + step] for first in blocks[::step]]


def _unpack(layer: Storage, band: range, weight: torch.Tensor) -> None:
    launch = jit.Stream(layer.device).launch
    for trellis in layer.trellises:
        first, stop = max(band.start, trellis.first_block), min(band.stop, trellis.first_block + trellis.blocks)
        if first < stop:
            addresses = (
                trellis.panels.data_ptr() + 4 * trellis.panels.stride(1) * (first - trellis.first_block),
                layer.suh.data_ptr(),
                layer.svh.data_ptr() + 2 * BLOCK * first,
                layer.part_of_block.data_ptr() + 4 * first,
                weight.data_ptr() + 2 * BLOCK * layer.inputs * (first - band.start),
            )
            kernel, squares = kernels.unpack(trellis.bits, layer.codebook), (stop - first) * layer.inputs // BLOCK
            launch(kernel, squares, *map(POINTER.pack, addresses), INT.pack(layer.inputs))
