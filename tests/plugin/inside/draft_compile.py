"""Compiles the drafts' kernels for a GPU that is not there. Triton's interpreter accepts more than its compiler.

python -m tests.plugin.inside.draft_compile CAPABILITY
"""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

vllm = mock.Mock(triton=triton, tl=triton.language)  # Its import would take longer than the rest.
sys.modules |= dict.fromkeys(["vllm", "vllm.logger", "vllm.triton_utils", "vllm.v1.worker.gpu"], vllm)
vllm.buffer_utils.UvaBuffer = lambda shape, dtype: SimpleNamespace(uva=lambda: torch.zeros(shape, dtype=dtype))


def compile_only(kernel, *args, grid, warmup, run=triton.JITFunction.run, **options):
    print(kernel.__name__, run(kernel, *args, grid=grid, warmup=True, **options).metadata.shared)


def launch_all():
    from sparkgap_vllm.adapter.v41.drafts import choice, markov, options, tally

    ints, longs = (functools.partial(torch.zeros, dtype=dtype) for dtype in (torch.int32, torch.int64))
    requests = mock.Mock(max_num_reqs=4, device="cpu", **{"all_token_ids.gpu": ints(4, 64), "total_len.gpu": ints(4)})
    for levers in ({}, {"copy_drafts": 0}, {"confident_drafts": False}):
        chooser = choice.Choice(options.DraftOptions(block=5, **levers), requests)
        chooser(longs(1), longs(1, 5), torch.zeros(1, 5))
    tally.Tally(chooser).add(SimpleNamespace(num_reqs=1, idx_mapping=longs(1), cu_num_logits=ints(2)), ints(1))
    matrix = torch.randn(1000, 256).bfloat16()
    with torch.no_grad(), mock.patch.object(torch, "empty", torch.zeros):  # No kernel fills the chain.
        markov.MarkovScreen(matrix, matrix)(torch.zeros(1, 5, 1000).bfloat16(), ints(1), longs(1, 5))


if __name__ == "__main__":
    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", int(sys.argv[1]), 32)})
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    launch_all()
