"""The vLLM plugin: DeepSeek-V4.1 in EXL3, with Engram on disk. It imports nothing from the `sparkgap` package."""

import logging

from sparkgap_vllm import version

LOAD_FORMAT = "sparkgap"

# vLLM shows only the loggers under its own name.
log = logging.getLogger("vllm.sparkgap")


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model, so it only adds two names and imports little."""
    if objection := version.objection():
        log.warning("%s", objection)
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config
        from vllm.model_executor.model_loader import register_model_loader

        from sparkgap_vllm.loader import Loader
        from sparkgap_vllm.quantization import Exl3Config
    except ImportError:
        if objection:
            return
        raise
    # On another vLLM both are still registered, to refuse their first use with the objection.
    register_quantization_config(Exl3Config.get_name())(Exl3Config)
    register_model_loader(LOAD_FORMAT)(Loader)
