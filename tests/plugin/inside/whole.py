"""vLLM's whole engine on the CPU: its scheduler, GPU model runner, start-up runs, drafter and sampler.

No CUDA graph is captured, and a token attends only to itself, so Engram is all that it knows of the tokens before it.
Importing this module changes vLLM for good: give it a process of its own.
"""

# First, since other modules bind the names that it replaces: vLLM's own stand-ins for streams and pinned memory.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import contextlib
import ctypes
import functools
import os
import sys
from unittest import mock

import torch
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.buffer_utils import UvaBufferPool

from sparkgap_vllm.exl3 import reference
from tests.plugin.inside import standins

FLAGS = ["--worker-cls", f"{__name__}.Worker", "--enforce-eager", "--kv-cache-memory-bytes", "64M"]
FLAGS += ["--kv-cache-dtype", "fp8", "--kernel-config", '{"enable_cutedsl_warmup":false}']


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device, meeting = torch.device("cpu"), self.distributed_init_method
        gpu_worker.init_worker_distributed_environment(self.vllm_config, self.rank, meeting, self.local_rank, "gloo")
        self.init_snapshot = mock.Mock(free_memory=0)
        self._init_workspace_and_model_runner()

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return contextlib.nullcontext()

    def shutdown(self):
        """vLLM's clean-up needs a GPU."""


def normed(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def mix_before(*args, norm_weight, norm_eps, **options):
    post, comb, x, pre = mhc_pre_delayed_torch(*args, **options)
    return post, comb, normed(x, norm_weight, norm_eps), pre


def mix_between(x, residual, post, comb, *args, pre_mix, norm_weight, norm_eps, **_):
    residual = mhc_post_torch(x, residual, post, comb)
    mixed = mix_before(residual, *args, pre_mix=pre_mix, norm_weight=norm_weight, norm_eps=norm_eps)
    return residual, *mixed, residual.mean(1)


def attend(attn, hidden_states, qr, kv, qr_scale, kv_score, indexer_weights, positions, out):
    out[:, : attn.n_local_heads] = attn._wq_b_proj(qr).view(len(qr), -1, attn.head_dim).sigmoid() * kv[:, None]


def grouped(heads, *_, n_groups, **__):
    return heads.reshape(len(heads), n_groups, -1), None


def add_engram_value(engram, streams, keys_and_value, keep, tokens):
    return streams + 0.5 * (keys_and_value[:, -engram.dim :] * keep[:, None])[:, None]


def zero_blocks(zeroer, block_ids):
    if zeroer._meta:
        for address, stride, size in zip(*(each.tolist() for each in zeroer._meta[:3]), strict=True):
            for block in block_ids:
                ctypes.memset(address + 4 * block * stride, 0, 4 * size)


def replace_gpu_kernels():
    from vllm.model_executor.warmup import kernel_warmup
    from vllm.models.deepseek_v41.attention import DeepseekV4Attention
    from vllm.models.deepseek_v41.nvidia import dspark, model, model_state
    from vllm.v1.sample.ops import topk_topp_sampler

    model.mhc_post_tilelang = dspark.mhc_post_tilelang = mhc_post_torch
    model.mhc_pre_delayed_tilelang, model.mhc_shifted_post_pre = mix_before, mix_between
    DeepseekV4Attention._prepare_and_attn = attend
    DeepseekV4Attention.forward_kv = dspark._insert_context_kv = lambda *_: None
    torch.library.impl("aten::mm.dtype", "CPU")(lambda left, right, dtype: left.to(dtype) @ right.to(dtype))
    torch.ops._C.rms_norm = lambda out, x, weight, eps: out.copy_(normed(x, weight, eps))
    SiluAndMul.forward = staticmethod(SiluAndMul.forward_native)
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"], topk_topp_sampler.HAS_TRITON = "0", False
    kernel_warmup.qwen_vl_triton_warmup = lambda runner: None  # imports torchvision
    torch.accelerator.empty_host_cache = lambda: None
    current_platform.get_current_memory_usage = lambda device: 0
    model_state.UvaBufferPool = UvaBufferPool
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            module.PIN_MEMORY = False


def replace_slow_kernels():
    """Triton's interpreter would take minutes over these."""
    from vllm.models.deepseek_v4.common import grouped_wo_a
    from vllm.models.deepseek_v4.nvidia.ops import o_proj
    from vllm.models.deepseek_v41 import attention
    from vllm.models.deepseek_v41.nvidia import dspark, model
    from vllm.v1.attention.backends.mla import sparse_swa
    from vllm.v1.worker.utils import KVBlockZeroer

    attention.fused_q_kv_rmsnorm = lambda q, kv, *rest: (normed(q, rest[0], rest[2]), normed(kv, *rest[1:]))
    grouped_wo_a.fused_inv_rope_fp8_quant = o_proj.fused_inv_rope_fp8_quant = grouped
    model.Engram._post_wkv = add_engram_value
    model.hc_expand = lambda x, streams: x[:, None].repeat(1, streams, 1)
    model.hc_collapse_triton = dspark.hc_collapse_triton = lambda x, mix: (mix[..., None] * x).sum(1).to(x.dtype)
    sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL = mock.Mock()
    sparse_swa._COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL = mock.Mock()
    KVBlockZeroer.zero_block_ids = zero_blocks
    reference.weight = standins.weight = functools.cache(reference.weight)


standins.install()
replace_gpu_kernels()
replace_slow_kernels()
