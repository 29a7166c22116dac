"""ExLlamaV3's own quantizer, out of its wheel, without the rest of ExLlamaV3."""

import importlib
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.exl3_peer_build import compile_extension

ATTENTION_BITS, EXPERT_BITS = 5, 3

BINDINGS = """
#include <torch/extension.h>
#include "quant/pack.cuh"
#include "quant/quantize.cuh"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("quantize_tiles", &quantize_tiles);
  module.def("quantize_tiles_scratch", &quantize_tiles_scratch);
  module.def("pack_trellis", &pack_trellis);
}
"""
# The converter's defaults.
SETTINGS = {"mul1": True, "scaled_hessian": True, "apply_out_scales": None}


def build(package: Path) -> ModuleType:
    """The quantizer's kernels for our two widths. The other widths get empty definitions, so that it links."""
    folder = package / "exllamav3_ext" / "quant"
    units = sorted(folder.glob("comp_units/quantize_tiles_*.cu"))
    used = [folder / "comp_units" / f"quantize_tiles_inst_k{bits}.cu" for bits in (EXPERT_BITS, ATTENTION_BITS)]
    lines = (line for unit in units if unit not in used for line in unit.read_text().splitlines())
    empty = [line.partition("{")[0] + "{ return nullptr; }" for line in lines if line.startswith("fp_quantize_tiles")]
    header = '#include "quant/comp_units/quantize_tiles_instances.cuh"'
    own_sources = {"bindings.cpp": BINDINGS, "empty_units.cu": "\n".join([header, *empty, ""])}
    dispatch = [folder / f"{name}.cu" for name in ("quantize", "pack", "exl3_devctx")]
    return compile_extension("exllamav3_quantizer", package, [*dispatch, *used], own_sources)


@cache
def library(package: Path) -> ModuleType:
    """Its `quantize.py`. The packages above it are made bare, since their `__init__` would build every kernel."""
    for name in ("exllamav3", "exllamav3.util", "exllamav3.modules", "exllamav3.modules.quant"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(package.parent.joinpath(*name.split(".")))]
    sys.modules["exllamav3.ext"] = ModuleType("exllamav3.ext")
    sys.modules["exllamav3.ext"].exllamav3_ext = build(package)
    module = importlib.import_module("exllamav3.modules.quant.exl3_lib.quantize")
    module.NO_SWAP = True  # Everything fits on the GPU.
    return module


def quantize(
    package: Path, weights: Mapping[str, torch.Tensor], hessians: list[torch.Tensor], bits: int, seed: int
) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors for the named [outputs, inputs] weights.

    `hessians` holds the mean of x'x over the input rows: one for each weight, or one that all of them share.
    """
    device = hessians[0].device
    inputs = [{"H": hessian.clone(), "count": 1, "finalized": False, "device": device} for hessian in hessians]
    results = library(package).quantize_exl3_batch(
        [weight.T.contiguous() for weight in weights.values()],
        inputs * (len(weights) // len(inputs)),
        [SETTINGS | {"K": bits, "seed": seed + index, "devices": [device]} for index in range(len(weights))],
    )
    return {
        f"{name}.{suffix}": tensor
        for name, (_, tensors) in zip(weights, results, strict=True)
        for suffix, tensor in tensors.items()
    }
