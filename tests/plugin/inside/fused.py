"""Runs the fused pass of every layer with a stand-in for the GPU, which notes each kernel and runs none."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import base_loader
from vllm.models.deepseek_v41 import attention, compressor

from sparkgap_vllm.adapter import weights
from sparkgap_vllm.adapter.v41.fused import layer as fused_layer
from sparkgap_vllm.exl3 import jit
from tests.plugin.inside import engine


def launches(argv, meeting, rows=6, **where):
    """How many layers are fused, their kernels in order, and those that the loader did not compile ahead."""
    compiled, launched = set(), []
    stream = SimpleNamespace(launch=lambda kernel, *_: launched.append(kernel))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(weights, "compile_ahead", lambda kernels, _: compiled.update(kernels)))
        stack.enter_context(mock.patch.object(base_loader, "process_weights_after_loading"))  # Repacking needs a GPU.
        worker = stack.enter_context(engine.worker(argv, meeting, **where))
        stack.enter_context(set_forward_context(None, worker.config))
        stack.enter_context(mock.patch.multiple(jit, Stream=lambda _: stream, multiprocessors=lambda _: 48))
        stack.enter_context(mock.patch.object(jit, "resident_blocks", lambda *_: 48))
        stack.enter_context(mock.patch.object(torch, "cuda", mock.MagicMock()))
        stack.enter_context(mock.patch.object(fused_layer, "hc_expand", lambda x, n: x[:, None].repeat(1, n, 1)))
        stack.enter_context(mock.patch.object(attention, "fused_indexer_q_rope_quant", lambda _, q, *__, **___: (q, q)))
        stack.enter_context(mock.patch.object(attention.SparseAttnIndexer, "forward"))
        stack.enter_context(mock.patch.object(compressor.DeepseekV4CompressorKVScoreLinear, "forward"))
        layers = [*worker.backbone.layers, *worker.drafter.model.layers]
        fused = [layer for layer in layers if isinstance(layer.forward, fused_layer.FusedLayer)]
        x, positions = torch.zeros(rows, layers[0].hidden_size, dtype=torch.bfloat16), torch.arange(rows)
        streams = post = comb = pre = None
        for layer in fused:
            parts = {"_sparse_indexer_and_attn": mock.Mock()}
            with mock.patch.multiple(layer.attn, **parts):
                x, streams, post, comb, pre, _ = layer.forward._forward(
                    x, positions, positions, pre, post, comb, streams
                )
    names = [kernel.instance.partition("<")[0] for kernel in launched]
    return len(fused), names, [kernel.instance for kernel in set(launched) - compiled]
