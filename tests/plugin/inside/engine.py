"""Builds and loads a model from the words of `vllm serve`, as each of vLLM's workers does."""

import contextlib
from dataclasses import dataclass

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu.spec_decode.dspark.utils import load_dspark_model

from tests.bed import standin_gpu
from tests.bed.vllm_source_calls import serve_namespace
from tests.plugin.inside import standins

FLAGS = ["--max-model-len", "256", "--max-num-batched-tokens", "64", "--max-num-seqs", "4", "--kv-cache-dtype", "fp8"]
FLAGS += ["--kernel-config", '{"enable_jit_warmup":false}']


@dataclass
class Worker:
    config: object
    model: torch.nn.Module
    drafter: torch.nn.Module | None
    rank: int
    ranks: int

    @property
    def backbone(self):
        return self.model.language_model.model


def configure(argv, ranks=1):
    folder, *flags = map(str, argv)
    nodes = ["--tensor-parallel-size", str(ranks), "--nnodes", str(ranks), "--distributed-executor-backend", "mp"]
    namespace = serve_namespace([folder, *FLAGS, *nodes * (ranks > 1), *flags])
    namespace.model = folder
    return AsyncEngineArgs.from_cli_args(namespace).create_engine_config()


@contextlib.contextmanager
def worker(argv, meeting, rank=0, ranks=1, gpu=standin_gpu.GB10, device=None):
    """The ranks find each other through the file `meeting`, and talk over loopback."""
    standins.install()
    standin_gpu.capability = gpu
    config = configure(argv, ranks)
    config.load_config.device = device
    config.parallel_config.nnodes = 1  # or vLLM would look for the head's address
    with set_current_vllm_config(config), torch.inference_mode():
        distributed.init_distributed_environment(ranks, rank, f"file://{meeting}", rank, "gloo")
        try:
            distributed.ensure_model_parallel_initialized(ranks, 1)
            model = get_model(vllm_config=config)
            drafter = load_dspark_model(model, config) if config.speculative_config else None
            yield Worker(config, model, drafter, rank, ranks)
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def graph_sizes(argv):
    """For each count of rows a request, the most requests in a decode graph, for exactly these words."""
    namespace = serve_namespace(list(map(str, argv)))
    namespace.model = namespace.model_tag
    config = AsyncEngineArgs.from_cli_args(namespace).create_engine_config()
    graphs, widths = config.compilation_config, config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    sizes, most_tokens = graphs.decode_cudagraph_capture_request_sizes, decode_cudagraph_capture_max_tokens(graphs)
    return {rows: requests for requests, rows in sorted(decode_cudagraph_capture_shapes(sizes, widths, most_tokens))}
