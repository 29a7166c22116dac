"""The plugin's hold on vLLM, and what happens when vLLM changes under it."""

import contextlib
from unittest import mock

from vllm.models.deepseek_v41.common.engram import Engram
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu_worker import Worker

from sparkgap_vllm.adapter import contract, log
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
