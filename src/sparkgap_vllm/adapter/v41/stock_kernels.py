"""Changes when vLLM compiles its own kernels: the costliest before the weights are in, and unused ones never."""

import functools
import time
from typing import Any

from vllm.model_executor.warmup import kernel_warmup
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

from sparkgap_vllm.adapter import log

MHC_KERNELS = "vllm.model_executor.kernels.mhc.warmup"


def compile_mhc() -> None:
    """The kernels that mix the residual streams need nvcc, for about half a minute each at a first start.

    vLLM would run four compilers at once beside the weights, after its first step had compiled several one by one.
    """
    began, registered = time.monotonic(), JitWarmupRegistry._active.get()
    by_kernel = registered._registrations if registered else {}
    kernels = [kernel for kernel in by_kernel if type(kernel).__module__ == MHC_KERNELS]
    if not kernels:  # vLLM's warm-up is off.
        return
    early = JitWarmupRegistry(registered.vllm_config)
    with early.activate():
        for kernel in kernels:
            for args, kwargs in by_kernel[kernel]:
                early.register(kernel, *args, **kwargs)
    early.warmup()
    log.info("sparkgap: vLLM's mHC kernels were ready in %.1f s, before the weights.", time.monotonic() - began)


@functools.cache
def skip_unused_routers() -> None:
    """vLLM compiles its routers' kernels for few rows at every start, even on a GB10, whose routers never call them."""
    stock = kernel_warmup._warmup_ll_bf16_router_gemm

    def warm_up(model: Any) -> None:
        if any(getattr(module, "allow_ll_bf16_gemm", False) for module in model.modules()):
            stock(model)

    kernel_warmup._warmup_ll_bf16_router_gemm = warm_up
