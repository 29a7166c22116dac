"""Tells vLLM the names of the load format and the quantization method."""

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.model_loader import register_model_loader

from sparkgap_vllm.adapter import LOAD_FORMAT
from sparkgap_vllm.adapter.loader import Loader
from sparkgap_vllm.adapter.quantization import Exl3Config


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model, so it only adds two names and imports little."""
    register_quantization_config(Exl3Config.get_name())(Exl3Config)
    register_model_loader(LOAD_FORMAT)(Loader)
