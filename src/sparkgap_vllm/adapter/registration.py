"""Tells vLLM the names of the load format, the quantization method and the speculative method."""

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from sparkgap_vllm.adapter import LOAD_FORMAT, contract
from sparkgap_vllm.adapter.loader import Loader
from sparkgap_vllm.adapter.quantization import Exl3Config
from sparkgap_vllm.adapter.v41 import drafts


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model, so it only adds names and imports little."""
    register_quantization_config(Exl3Config.get_name())(Exl3Config)
    register_model_loader(LOAD_FORMAT)(Loader)
    if not contract.objection(contract.DRAFT_METHOD):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(drafts.METHOD, drafts.CONFIG)
