"""A stand-in for a GPU, under which vLLM's real CUDA platform and model code run on the CPU.

It reports a chosen compute capability, so that vLLM picks the classes of that GPU. Triton kernels run in Triton's
interpreter. vLLM's compiled kernels and the CUDA-only libraries can be imported and named, but not called.
"""

import importlib.abc
import importlib.machinery
import os
import sys

import torch

HOPPER, GB10 = (9, 0), (12, 1)
CUDA_ONLY = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C")
capability = GB10


class AbsentLibraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.startswith(CUDA_ONLY):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        pass


def install():
    """Call it before vLLM is imported."""
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1"}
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
        get_device_total_memory = classmethod(lambda cls, device_id=0: 2**37)

    vllm.platforms._current_platform = StandInPlatform()
