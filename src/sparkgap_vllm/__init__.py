"""The vLLM plugin: EXL3 weights, and DeepSeek-V4.1's Engram on disk. It imports nothing from `sparkgap`."""


def register() -> None:
    """The entry point. Its import waits for the call, so that the other packages here work without vLLM."""
    from sparkgap_vllm.adapter import registration

    registration.register()
