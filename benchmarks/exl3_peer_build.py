"""Builds the ExLlamaV3 kernels that the benchmark times, out of the project's wheel on PyPI.

Its full build makes every kernel for every width and codebook. Here the units that the benchmark never calls are
replaced by empty definitions, so that the dispatch code still links. No timed kernel is changed.
"""

import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType

from torch.utils.cpp_extension import load

from sparkgap_vllm.exl3.jit import cache_folder

RELEASE = "exllamav3==1.6.5"
CACHE = cache_folder() / RELEASE.replace("==", "-")

DISPATCH = (
    "coop_autotune exl3_devctx exl3_gemm exl3_gemv exl3_gemv_int8 exl3_kernel_map exl3_moe exl3_moe_coop reconstruct"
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
            f"MoeCoopKernel exl3_moe_coop_kernel_a_{width}({codebook}int, bool) {{ return {{}}; }}",
            f"MoeCoopKernel exl3_moe_coop_kernel_b_{width}({codebook}bool) {{ return {{}}; }}",
        ]
    tables = re.findall(r"^EXL3_KERNEL_INSTANCES_\w+\(.*\)", text, re.MULTILINE)
    getters = re.findall(r"^(?:fp_exl3_moe_kernel|void\*) \w+\(.*?\)", text, re.MULTILINE)
    return tables + [f"{getter} {{ return nullptr; }}" for getter in getters]


def unpack(wheel: Path, folder: Path) -> list[Path]:
    """Writes the sources under `folder`, once, and returns those to compile."""
    root = folder / "exllamav3" / "exllamav3_ext"
    first_time = not root.exists()
    if first_time:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    units = sorted(root.glob("quant/comp_units/exl3_*.cu"))
    timed = [unit for unit in units if TIMED_UNITS.fullmatch(unit.stem)]
    if first_time:
        empty = [line for unit in units if unit not in timed for line in empty_definitions(unit)]
        (root / "empty_units.cu").write_text(EMPTY_UNITS_HEADER + "\n".join(empty) + "\n")
        (root / "benchmark_bindings.cpp").write_text(BINDINGS)
    dispatch = [root / "quant" / f"{name}.cu" for name in DISPATCH.split()]
    return [root / "benchmark_bindings.cpp", root / "empty_units.cu", *dispatch, *timed]


def download() -> Path:
    if not any(CACHE.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(CACHE), RELEASE]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return next(CACHE.glob("*.whl"))


def build(wheel: Path | None) -> ModuleType:
    """Needs nvcc and ninja. Only the first call on a machine compiles."""
    sources = unpack(wheel or download(), CACHE)
    return load(
        "exllamav3_peer",
        [str(source) for source in sources],
        extra_include_paths=[str(sources[0].parent)],
        extra_cuda_cflags=["-O3", "--use_fast_math"],
        build_directory=str(CACHE),
    )
