"""Where vLLM has no hook, a name is rebound in memory.

Read this first when vLLM changes, then `in_place`, `fused` and `stock_kernels`.

The classes are rebound only while the plugin's loader builds a model. The functions are called later, so they stay
rebound, and leave any other model to vLLM's own. `contract` lists each name.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v41 import attention
from vllm.models.deepseek_v41.common.engram import Engram
from vllm.models.deepseek_v41.nvidia import model as backbone
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.worker.gpu_worker import Worker

from sparkgap_vllm.adapter import LOAD_FORMAT, contract
from sparkgap_vllm.adapter.methods import Exl3LinearMethod
from sparkgap_vllm.adapter.options import Options
from sparkgap_vllm.adapter.quantization import MODEL_TYPE
from sparkgap_vllm.adapter.v41 import cache, tail_skip, warmup
from sparkgap_vllm.adapter.v41.engram_layer import DiskEngram
from sparkgap_vllm.adapter.v41.staging import Staging
from sparkgap_vllm.errors import Refusal


class SlicedWoA(DeepseekV4GroupedWoA):
    """vLLM's multiplies by `.weight`, past the quantization method. Hopper's and GB10's attention both come here."""

    def grouped_forward(self, *inputs: torch.Tensor, **options: Any) -> Any:
        if not isinstance(self.quant_method, Exl3LinearMethod):
            return super().grouped_forward(*inputs, **options)
        shape = {name: options[name] for name in ("n_groups", "heads_per_group", "nope_dim", "rope_dim")}
        groups = self.grouped_input(*inputs, **shape)
        return self.quant_method.linear(groups).view(len(groups), shape["n_groups"], options["o_lora_rank"])


class QuantizableHead(ParallelLMHead):
    """vLLM builds the head with no quantization config."""

    def __init__(self, *sizes: int, prefix: str) -> None:
        super().__init__(*sizes, prefix=prefix, quant_config=get_current_vllm_config().quant_config)


@contextmanager
def layers(*, exl3: bool, engram_on_disk: bool) -> Iterator[None]:
    _rebind_functions()
    with ExitStack() as rebound:
        if exl3:
            rebound.enter_context(patch.object(attention, "DeepseekV4GroupedWoA", SlicedWoA))
            rebound.enter_context(patch.object(backbone, "ParallelLMHead", QuantizableHead))
        if engram_on_disk:
            rebound.enter_context(patch.object(backbone, "Engram", DiskEngram))
        yield


def check_took_effect(model: Any, context: int, *, exl3: bool, engram_on_disk: bool) -> None:
    """A vLLM that keeps a name but no longer builds the model through it would pass the plugin by in silence."""
    modules = list(model.modules())

    def all_are(stock: type, ours: type) -> bool:
        return {type(module) for module in modules if isinstance(module, stock)} == {ours}

    indexers = [module for module in modules if isinstance(module, attention.DeepseekV4Indexer)]
    took_effect = {
        "the attention's output projection": not exl3 or all_are(DeepseekV4GroupedWoA, SlicedWoA),
        "the head": not exl3 or all_are(ParallelLMHead, QuantizableHead),
        "the Engram layers": not engram_on_disk or all_are(Engram, DiskEngram),
        "the indexers' buffer": all(each.max_total_seq_len <= context for each in indexers),
    }
    if missed := [part for part, is_ours in took_effect.items() if not is_ours]:
        raise Refusal(f"this vLLM built {' and '.join(missed)} without the plugin. {contract.FIX}")


def stage_each_step(model: Any, staging: Staging) -> None:
    """Extends the model state that vLLM chose for this GPU.

    Its `prepare_inputs` is the last Python that runs before a step. The model's own does not run at all when a full
    CUDA graph is replayed.
    """
    stock: Any = model.get_model_state_cls()

    class StagingModelState(stock):
        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            staging.ahead.add(new_req_data.req_id, new_req_data.prefill_token_ids)

        def remove_request(self, req_id: str) -> None:
            super().remove_request(req_id)
            staging.ahead.remove(req_id)

        def preprocess_state(self, input_batch: Any, *args: Any) -> None:
            """This is the first to see a step's batch."""
            staging.read_ahead(input_batch)
            super().preprocess_state(input_batch, *args)

        def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
            inputs = super().prepare_inputs(input_batch, req_states)
            staging.before_step(input_batch, inputs["lookback_token_ids"])
            return inputs

        def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> Any:
            staging.before_capture()
            return super().prepare_dummy_inputs(num_reqs, num_tokens)

    model.get_model_state_cls = lambda: StagingModelState


@functools.cache
def _rebind_functions() -> None:
    stock_buffer_size = indexer.get_max_prefill_buffer_size
    stock_sizing, stock_last_step = Worker.determine_available_memory, Worker._maybe_activate_jit_monitor

    def buffer_size(vllm_config: Any) -> Any:
        """Keys that the indexers gather at once. vLLM makes room for 16 to 40 contexts, up to 2 GiB."""
        return vllm_config.model_config.max_model_len if _is_ours(vllm_config) else stock_buffer_size(vllm_config)

    def size_cache(worker: Any) -> Any:
        config = worker.vllm_config
        if _is_ours(config) and _options(config).fit_cache:
            cache.fit(worker)
        return stock_sizing(worker)

    def finish_start(worker: Any) -> None:
        """By now the graphs are captured, so a step takes the path that a request's will."""
        config = worker.vllm_config
        if _is_ours(config) and _options(config).tail_skip:
            tail_skip.skip_in_drafter(worker.model_runner)
        if _is_ours(config) and warmup.is_wanted(config):
            warmup.warm_up(worker)
        stock_last_step(worker)

    attention.get_max_prefill_buffer_size = indexer.get_max_prefill_buffer_size = buffer_size
    Worker.determine_available_memory, Worker._maybe_activate_jit_monitor = size_cache, finish_start


def _options(config: Any) -> Options:
    return Options.parse(config.load_config.model_loader_extra_config)


def _is_ours(config: Any) -> bool:
    return (config.load_config.load_format, config.model_config.hf_config.model_type) == (LOAD_FORMAT, MODEL_TYPE)
