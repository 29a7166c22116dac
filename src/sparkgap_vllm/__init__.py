"""The vLLM plugin: DeepSeek-V4.1 in EXL3, with Engram on disk. It imports nothing from the `sparkgap` package."""


def register() -> None:
    """The entry point. Its import waits for the call, so that the other packages here work without vLLM."""
    from sparkgap_vllm.adapter import registration

    registration.register()
