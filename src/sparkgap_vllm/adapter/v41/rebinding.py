"""Every place where vLLM has no hook, and a name is rebound in memory. Read this first when vLLM changes.

The classes are rebound only while the plugin's loader builds a model, so no other model meets them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v41 import attention
from vllm.models.deepseek_v41.nvidia import model as backbone

from sparkgap_vllm.adapter.methods import Exl3LinearMethod
from sparkgap_vllm.adapter.v41.engram_layer import DiskEngram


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
    with ExitStack() as rebound:
        if exl3:
            rebound.enter_context(patch.object(attention, "DeepseekV4GroupedWoA", SlicedWoA))
            rebound.enter_context(patch.object(backbone, "ParallelLMHead", QuantizableHead))
        if engram_on_disk:
            rebound.enter_context(patch.object(backbone, "Engram", DiskEngram))
        yield


def before_each_step(model: Any, work: Callable[[Any, Any, torch.Tensor], None]) -> None:
    """Extends the model state that vLLM chose for this GPU.

    Its `prepare_inputs` is the last Python that runs before a step. The model's own does not run at all when a full
    CUDA graph is replayed.
    """
    stock: Any = model.get_model_state_cls()

    class StagingModelState(stock):
        def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
            inputs = super().prepare_inputs(input_batch, req_states)
            work(input_batch, req_states, inputs["lookback_token_ids"])
            return inputs

    model.get_model_state_cls = lambda: StagingModelState
