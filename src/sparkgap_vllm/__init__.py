"""The vLLM plugin: EXL3 weights, and DeepSeek-V4.1's Engram on disk. It imports nothing from `sparkgap`."""

from sparkgap_vllm.adapter import contract, log


def register() -> None:
    """The entry point. Its import waits for the call, so that the other packages here work without vLLM."""
    try:
        from sparkgap_vllm.adapter import registration
    except ImportError:
        if not (refusal := contract.objection(contract.COMMON)):
            raise
        log.warning("%s", refusal)  # Raising would stop models that do not need the plugin.
    else:
        registration.register()
