"""Builds the ExLlamaV3 kernels that the benchmark times, out of the project's wheel on PyPI.

Its full build makes every kernel for every width and codebook. Here the units that the benchmark never calls are
replaced by empty definitions, so that the dispatch code still links. No timed kernel is changed.
"""

import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

from torch.utils.cpp_extension import load

from sparkgap_vllm.exl3.jit import cache_folder

RELEASE = "exllamav3==1.7.4"
CACHE = cache_folder() / RELEASE.replace("==", "-")

DISPATCH = (
    "coop_autotune exl3_devctx exl3_gemm exl3_gemv exl3_gemv_fp32 exl3_gemv_int8 exl3_kernel_map "
    "exl3_moe exl3_moe_coop exl3_moe_coop_dp4a reconstruct"
)
TIMED_UNITS = re.compile(
    r"exl3_(moe_coop_inst_k[234]|moe_inst_k3_cb2(_m\d+)?|comp_unit_[456]_cb2|gemv_int8_inst_\w+_k[456])"
)

BINDINGS = """
#include <torch/extension.h>
#include "quant/exl3_gemm.cuh"
#include "quant/exl3_gemv.cuh"
#include "quant/exl3_moe.cuh"
#include "quant/exl3_moe_coop.cuh"
#include "quant/reconstruct.cuh"

extern bool _exl3_gemv_int8_mode_chk;
void Graph::record_param(void*, int, int, int) {}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("gemm", &exl3_gemm);
  module.def("gemv", &exl3_gemv);
  module.def("decode_experts", &exl3_moe_coop);
  module.def("prefill_experts", &exl3_moe);
  module.def("prefill_concurrency", &exl3_moe_max_concurrency);
  module.def("reconstruct", &reconstruct_had_batch);
  module.def("allow_int8", [](bool allow) {
    setenv("EXL3_INT8_GEMV", allow ? "2" : "0", 1);
    _exl3_gemv_int8_mode_chk = false;
  });
}
"""

EMPTY_UNITS_HEADER = """
#include <cuda_fp16.h>
#include <cstdint>
#include "util.h"
#include "util.cuh"
#include "quant/exl3_kernel_map.cuh"
#include "quant/comp_units/exl3_moe_instances.cuh"
#include "quant/comp_units/exl3_moe_coop_instances.cuh"
#undef EXL3_GEMM_INST
#undef EXL3_MGEMM_INST
#define EXL3_GEMM_INST(...) nullptr,
#define EXL3_MGEMM_INST(...) nullptr,
"""


def empty_definitions(unit: Path) -> list[str]:
    """What the unit exports, with no kernel behind it."""
    text = unit.read_text()
    if "moe_coop" in unit.name:
        width = unit.stem.rpartition("_")[2]
        codebook = "int, " if width.startswith("k") else ""
        return [
            f"MoeCoopKernel exl3_moe_coop_kernel_a_{width}({codebook}int, bool, bool) {{ return {{}}; }}",
            f"MoeCoopKernel exl3_moe_coop_kernel_b_{width}({codebook}bool) {{ return {{}}; }}",
        ]
    tables = re.findall(r"^EXL3_KERNEL_INSTANCES_\w+\(.*\)", text, re.MULTILINE)
    getters = re.findall(r"^(?:fp_exl3_moe_kernel|void\*) \w+\(.*?\)", text, re.MULTILINE)
    return tables + [f"{getter} {{ return nullptr; }}" for getter in getters]


def unpack(wheel: Path | None) -> Path:
    """The folder of the `exllamav3` package, out of `wheel` or one that pip fetches. Only the first call unpacks."""
    if not (package := CACHE / "exllamav3").exists():
        with zipfile.ZipFile(wheel or download()) as archive:
            archive.extractall(CACHE)
    return package


def download() -> Path:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(CACHE), RELEASE]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return next(CACHE.glob("*.whl"))


def compile_extension(name: str, package: Path, units: Iterable[Path], own_sources: Mapping[str, str]) -> ModuleType:
    """Builds ExLlamaV3's `units` with our own files, given by name. Needs nvcc and ninja, and compiles only once."""
    (folder := CACHE / name).mkdir(exist_ok=True)
    for file, text in own_sources.items():
        if not (folder / file).exists() or (folder / file).read_text() != text:  # or ninja would compile it again
            (folder / file).write_text(text)
    return load(
        name,
        [*(str(folder / file) for file in own_sources), *map(str, units)],
        extra_include_paths=[str(package / "exllamav3_ext")],
        extra_cuda_cflags=["-O3", "--use_fast_math"],
        build_directory=str(folder),
    )


def build(wheel: Path | None) -> ModuleType:
    package = unpack(wheel)
    folder = package / "exllamav3_ext" / "quant"
    units = sorted(folder.glob("comp_units/exl3_*.cu"))
    timed = [unit for unit in units if TIMED_UNITS.fullmatch(unit.stem)]
    empty = "".join(f"{line}\n" for unit in units if unit not in timed for line in empty_definitions(unit))
    dispatch = [folder / f"{name}.cu" for name in DISPATCH.split()]
    own_sources = {"bindings.cpp": BINDINGS, "empty_units.cu": EMPTY_UNITS_HEADER + empty}
    return compile_extension("exllamav3_peer", package, [*dispatch, *timed], own_sources)
