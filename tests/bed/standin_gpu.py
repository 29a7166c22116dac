"""A stand-in for a GPU, under which vLLM's real CUDA platform and model code run on the CPU.

It reports a chosen compute capability, so that vLLM picks the classes of that GPU. Triton kernels run in Triton's
interpreter. vLLM's compiled kernels and the CUDA-only libraries can be imported and named, but not called.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

HOPPER, GB10 = (9, 0), (12, 1)
CUDA_ONLY = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C")
GLOO_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
capability = GB10


class AbsentLibraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(CUDA_ONLY):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        pass


class CuteKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The model's modules of CuTe DSL kernels become mocks: they cannot even be imported without it."""

    def find_spec(self, name, path, target=None):
        spec = name.startswith("vllm.models.deepseek_v41.") and importlib.machinery.PathFinder.find_spec(name, path)
        if spec and "\nimport cutlass\n" in Path(spec.origin).read_text():
            return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec):
        return mock.MagicMock()

    def exec_module(self, module):
        pass


class Idle:
    """A stream or an event. On the CPU all work is done in order anyway."""

    def __init__(self, *args, **kwargs):
        pass

    record = wait = wait_stream = wait_event = __init__


def install():
    """Call it before vLLM is imported."""
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.sched_yield = lambda: time.sleep(0.001)  # vLLM's processes spin on a core while they wait for each other.
    sys.meta_path.insert(0, AbsentLibraries())
    for probe in ("fp8", "block_fp8", "fp4"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{probe}", lambda capability: False)

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class StandInPlatform(CudaPlatformBase):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*capability))
        get_device_name = classmethod(lambda cls, device_id=0: "stand-in")
        get_device_communicator_cls = classmethod(lambda cls: GLOO_COMMUNICATOR)
        get_device_total_memory = classmethod(lambda cls, device_id=0: 2**37)
        is_arch_support_pdl = classmethod(lambda cls: False)  # the interpreter has no dependent launch

    vllm.platforms._current_platform = StandInPlatform()


def allow_models():
    """What building and loading a model asks of the device. Call it after `install`."""
    torch.ops._C.silu_and_mul = torch.ops._C.silu_and_mul_with_clamp = None
    torch.cuda.Stream = torch.cuda.Event = Idle
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(multi_processor_count=48)
    torch.accelerator.current_device_index = torch.accelerator.max_memory_allocated = lambda: 0
    torch.accelerator.empty_cache = lambda: None

    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    sys.meta_path.insert(0, CuteKernels())
    sys.modules["vllm.compilation.passes.pass_manager"] = mock.MagicMock()  # names compiled kernels as it is imported

    import vllm.utils.flashinfer
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.models import registry
    from vllm.models.deepseek_v41.nvidia import dspark, model

    registry._run_in_subprocess = lambda inspect: inspect()  # or each new architecture costs an import of vLLM
    vllm.utils.flashinfer.has_flashinfer_sparse_mla_sm120_config = lambda heads, top_k: True
    sparse_attn_indexer.has_deep_gemm = lambda: True
    # On Hopper these compile CuTe DSL kernels for the mixing of the residual streams.
    model.supports_ampere_mhc_overlap = dspark.supports_ampere_mhc_overlap = model.use_ampere_mhc = lambda *_: False
    model.mhc_boundary_weight = lambda *_: None
    _allow_scalar_masks()
    _hasten_the_interpreter()


def _allow_scalar_masks():
    """Triton's interpreter makes integers of a scalar condition that it broadcasts, and then refuses them as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load = InterpreterBuilder.create_masked_load
    InterpreterBuilder.create_masked_load = lambda builder, pointers, mask, *rest: load(
        builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest
    )


def _hasten_the_interpreter():
    """It patches all of Triton's language anew at each call of a kernel, and works out overflows that nothing reads."""
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang, builder = patch_once, interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_type, known = interpreter._get_np_dtype, {}  # It builds its table for each value.
    interpreter._get_np_dtype = lambda kind: (
        known[name] if (name := kind.scalar.name) in known else known.setdefault(name, numpy_type(kind))
    )
