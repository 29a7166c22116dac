"""Runs the fused pass of every layer with a stand-in for the GPU, which notes each kernel and runs none."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import base_loader
from vllm.models.deepseek_v41 import attention, compressor

from sparkgap_vllm.adapter import weights
from sparkgap_vllm.adapter.v41.fused import layer as fused_layer
from sparkgap_vllm.exl3 import jit
from tests.plugin.inside import engine


@contextlib.contextmanager
def noting_kernels(argv, meeting, **where):
    """Yields the worker, the kernels that its loader compiled, and those that are launched."""
    compiled, launched = set(), []
    stream = SimpleNamespace(launch=lambda kernel, *_: launched.append(kernel))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(weights, "compile_ahead", lambda kernels, _: compiled.update(kernels)))
        stack.enter_context(mock.patch.object(base_loader, "process_weights_after_loading"))  # Repacking needs a GPU.
        worker = stack.enter_context(engine.worker(argv, meeting, **where))
        stack.enter_context(mock.patch.multiple(jit, Stream=lambda _: stream, multiprocessors=lambda _: 48))
        stack.enter_context(mock.patch.object(jit, "resident_blocks", lambda *_: 48))
        stack.enter_context(mock.patch.object(torch, "cuda", mock.MagicMock()))
        stack.enter_context(mock.patch.object(fused_layer, "hc_expand", lambda x, n: x[:, None].repeat(1, n, 1)))
        stack.enter_context(mock.patch.object(attention, "fused_indexer_q_rope_quant", lambda _, q, *__, **___: (q, q)))
        stack.enter_context(mock.patch.object(attention.SparseAttnIndexer, "forward"))
        stack.enter_context(mock.patch.object(compressor.DeepseekV4CompressorKVScoreLinear, "forward"))
        yield worker, compiled, launched


def step(layers, rows):
    x, positions = torch.zeros(rows, layers[0].hidden_size, dtype=torch.bfloat16), torch.arange(rows)
    streams = post = comb = pre = None
    for layer in layers:
        x, streams, post, comb, pre, _ = layer.forward._forward(x, positions, positions, pre, post, comb, streams)


class Pointers(TorchFunctionMode):
    """Notes what lies behind each pointer. A kernel gets the address alone, and would misread any other layout."""

    def __init__(self):
        super().__init__()
        self.layouts = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.data_ptr:
            self.layouts.append((str(args[0].dtype), tuple(args[0].shape[-1:]), args[0].is_contiguous()))
        return function(*args, **kwargs or {})


def launches(argv, meeting, rows=6, **where):
    with noting_kernels(argv, meeting, **where) as (worker, compiled, launched):
        layers = [*worker.backbone.layers, *worker.drafter.model.layers]
        fused = [layer for layer in layers if isinstance(layer.forward, fused_layer.FusedLayer)]
        for layer in fused:
            layer.attn._sparse_indexer_and_attn = mock.Mock()
        with set_forward_context(None, worker.config), Pointers() as pointers:
            if fused:
                step(fused, rows)
    return {
        "layers": len(fused),
        "kernels": [kernel.instance.partition("<")[0] for kernel in launched],
        "compiled late": [kernel.instance for kernel in set(launched) - compiled],
        "layouts": pointers.layouts,
    }
