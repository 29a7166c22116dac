"""Compiles CUDA kernels, ahead or at their first use, keeps them on disk, and launches them on torch's current stream.

NVRTC and its bindings come with every CUDA build of torch, so there is no toolkit to install and no C++ ABI to match.
"""

import ctypes
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

SOURCES = Path(__file__).parent / "cuda"
OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--ptxas-options=--verbose")
COMPILERS = 4  # at once. Together they take 0.35 GiB, which on a Spark is the GPU's memory too.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernel:
    """One instance of a kernel template, such as `decode<6, MUL1>`, with the thread block that it needs."""

    header: str  # in `cuda/`, or an absolute path
    instance: str
    threads: int
    shared_bytes: int = 0


@dataclass(frozen=True)
class Binary:
    symbol: bytes
    cubin: bytes


@dataclass(frozen=True)
class Compilation:
    binary: Binary
    ptx: str
    report: str  # the assembler's, of the registers and memory that the kernel uses


def compile_kernel(kernel: Kernel, architecture: str) -> Compilation:
    source, instance = f'#include "{kernel.header}"'.encode(), kernel.instance.encode()
    options = [option.encode() for option in (*OPTIONS, f"-I{SOURCES}", f"-arch={architecture}")]
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"exl3.cu", 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, instance))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, report))
        if status:
            raise RuntimeError(f"{kernel.instance} does not compile for {architecture}:\n{report.decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        ptx = bytes(_checked(nvrtc.nvrtcGetPTXSize(program)))
        _checked(nvrtc.nvrtcGetPTX(program, ptx))
        symbol = _checked(nvrtc.nvrtcGetLoweredName(program, instance))
        return Compilation(Binary(symbol, cubin), ptx.decode(), report.decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    if chosen := os.environ.get("SPARKGAP_KERNEL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkgap" / "kernels"


def cached_binary(kernel: Kernel, architecture: str) -> Binary:
    toolchain = _toolchain((SOURCES / kernel.header).parent)
    key = hashlib.sha256(repr((toolchain, OPTIONS, kernel.instance, architecture)).encode()).hexdigest()
    path = cache_folder() / key
    try:
        return Binary(*path.read_bytes().split(b"\n", 1))
    except OSError:
        binary = compile_kernel(kernel, architecture).binary
    try:
        _write_atomically(path, binary.symbol + b"\n" + binary.cubin)
    except OSError as error:
        log.warning("%s will be compiled at every start: %s. Set SPARKGAP_KERNEL_CACHE.", kernel.instance, error)
    return binary


def compile_ahead(kernels: Iterable[Kernel], device: torch.device) -> None:
    """Compiles the kernels that the cache lacks and loads them all on the GPU, so that no launch waits for either."""
    if device.type != "cuda":
        return
    device = torch.empty(0, device=device).device  # with its index, as a layer has it

    def load(kernel: Kernel) -> None:
        _checked(driver.cuCtxSetCurrent(_context(device)))
        _function(kernel, device)

    with ThreadPoolExecutor(COMPILERS) as pool:
        list(pool.map(load, set(kernels)))


class Stream:
    """Torch's current stream on the current device. Made once for several launches, as the host's time counts."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._handle = device, torch.cuda.current_stream(device).cuda_stream
        _checked(driver.cuCtxSetCurrent(_context(device)))  # torch leaves a new thread without one

    def launch(self, kernel: Kernel, blocks: int, *arguments: bytes) -> None:
        """The kernel may start before the one ahead of it has ended, so it must call wait_for_previous_kernel."""
        config, function = _launch(kernel, self._device, self._handle, blocks)
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def resident_blocks(kernel: Kernel, device: torch.device) -> int:
    """How many of the kernel's thread blocks the GPU holds at once."""
    occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
    return multiprocessors(device) * int(
        _checked(occupancy(_function(kernel, device), kernel.threads, kernel.shared_bytes))
    )


@lru_cache(maxsize=4096)
def _launch(kernel: Kernel, device: torch.device, stream: int, blocks: int) -> tuple[Any, Any]:
    early_start = driver.CUlaunchAttribute()
    early_start.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early_start.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs, config.numAttrs = [early_start], 1
    return config, _function(kernel, device)


@cache
def _context(device: torch.device) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))


@cache
def _function(kernel: Kernel, device: torch.device) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 9:
        raise RuntimeError(f"The EXL3 kernels need compute capability 9.0 or later; {device} has {major}.{minor}.")
    binary = cached_binary(kernel, f"sm_{major}{minor}a")  # Only code for this very GPU may move registers.
    function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(binary.cubin)), binary.symbol))
    attribute = driver.CUfunction_attribute
    _checked(
        driver.cuFuncSetAttribute(
            function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
        )
    )
    # Kernels overlap on a multiprocessor only if they divide its memory between L1 and shared alike.
    _checked(driver.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
    return function


@cache
def _toolchain(folder: Path) -> str:
    """A header in another folder may include those of `SOURCES`."""
    paths = {*SOURCES.glob("*.cuh"), *folder.glob("*.cuh"), *folder.glob("*.h")}
    sources = b"".join(path.read_bytes() for path in sorted(paths))
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor} {hashlib.sha256(sources).hexdigest()}"


def _write_atomically(path: Path, content: bytes) -> None:
    """Several ranks may fill one cache at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA refused a call for the EXL3 kernels: {status.name}.")
    return values[0] if values else None
