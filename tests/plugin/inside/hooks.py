"""The plugin's hold on vLLM, and what happens when vLLM changes under it."""

import contextlib
from unittest import mock

from vllm.model_executor.warmup import kernel_warmup
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.deepseek_v41.common.engram import Engram
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu_worker import Worker

from sparkgap_vllm.adapter import contract, log
from sparkgap_vllm.adapter.weights import Weights
from tests.plugin.inside import engine


def indexer_buffers(argv, meeting):
    """In keys: the room that the layers reserve, and the room that the steps are planned for."""
    with engine.worker(argv, meeting) as worker:
        layers = max(getattr(module, "max_total_seq_len", 0) for module in worker.model.modules())
        return {"layers": layers, "metadata": indexer.get_max_prefill_buffer_size(worker.config)}


def load_without_rebinding(argv, meeting):
    from sparkgap_vllm.adapter.v41 import rebinding

    unbound = mock.patch.object(rebinding, "patch", mock.Mock(object=lambda *_: contextlib.nullcontext()))
    with unbound, engine.worker([*argv, "--engram-config", '{"cpu_offload":false}'], meeting):
        pass


def order_of_a_start(argv, meeting):
    """Stand-ins for two kernels that a model registers. One is of mHC's module, which needs TileLang and nvcc."""
    events = []

    def kernel(module):
        methods = {"get_warmup_keys": lambda self, rows: [rows], "compile_many": lambda _, keys: events.extend(keys)}
        return type("StandIn", (), {"__module__": module, **methods})()

    allocate = Weights.allocate
    with (
        mock.patch.object(Weights, "allocate", lambda self: events.append("weights") or allocate(self)),
        JitWarmupRegistry(None).activate(),
    ):
        JitWarmupRegistry.register(kernel("vllm.model_executor.kernels.mhc.warmup"), rows="mHC")
        JitWarmupRegistry.register(kernel("elsewhere"), rows="another")
        with engine.worker(argv, meeting):
            return events


def router_kernels_compiled(argv, meeting, gpu):
    """Whether vLLM's warm-up gets to them. They are CuTe DSL's, which the bed lacks."""
    with (
        mock.patch("vllm.model_executor.kernels.linear.cute_dsl.ll_bf16.is_available", return_value=True),
        mock.patch("vllm.model_executor.kernels.linear.cute_dsl.ll_bf16.ll_bf16_gemm_kernel") as kernel,
        engine.worker(argv, meeting, gpu=gpu) as worker,
    ):
        kernel_warmup._warmup_ll_bf16_router_gemm(worker.model)
        return kernel.warmup.called


def steps_with_metadata_graphs(argv):
    """The streams and the rows a stream of each, as vLLM has them and with the plugin's drafts."""
    from vllm.models.deepseek_v41.nvidia.specialized_decode.runtime.metadata_graphs import AttnMetadataCudaGraphs

    from sparkgap_vllm.adapter.v41.drafts.model_state import _record_every_width

    config = engine.configure(argv)
    stock, ours = (AttnMetadataCudaGraphs(config, config.uniform_decode_query_len) for _ in range(2))
    _record_every_width(ours, config)
    return [{(streams, rows // streams) for streams, _, rows, _ in each.capture_keys()} for each in (stock, ours)]


def metadata_builders(argv, meeting, gpu):
    """For each builder of attention's metadata, whether vLLM can record it in a CUDA graph."""
    from vllm.models.deepseek_v41.nvidia.specialized_decode.runtime.metadata_graphs import _recordable_builders

    with engine.worker(argv, meeting, gpu=gpu) as worker:
        layers = worker.config.compilation_config.static_forward_context.values()
        builders = {each.get_attn_backend().get_builder_cls() for each in layers if hasattr(each, "get_attn_backend")}
        return {each.__name__: each in _recordable_builders() for each in builders}


def as_a_later_release():
    """The warning for a release that has changed only its number, and the refusal once it has changed three names."""
    engine.standins.install()
    with mock.patch("vllm.version.__version__", "0.99.0"), mock.patch.object(log, "warning") as warn:
        contract.require(contract.COMMON | contract.V41)
        # The module that is left out imports TileLang, which the bed lacks.
        contract.require({name: each for name, each in contract.IN_PLACE.items() if not name.endswith("mhc.warmup")})
        contract.warn_if_untested()
        with (
            mock.patch.object(Engram, "prepare_embeddings", lambda self, layer, hash_ids: None),
            mock.patch.object(InputBatch, "is_prefilling_np"),
            mock.patch.object(Worker, "_maybe_activate_jit_monitor"),
        ):
            del InputBatch.is_prefilling_np, Worker._maybe_activate_jit_monitor
            refusal = str(contract.objection(contract.V41))
    template, *values = warn.call_args.args
    return template % tuple(values), refusal
