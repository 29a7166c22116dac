"""The plugin builds on vLLM's internal interfaces, so it works only with the releases that it was tested on."""

from sparkgap_vllm.errors import Refusal

SUPPORTED = ("0.36.0",)


def objection() -> Refusal | None:
    from vllm.version import __version__

    if __version__.partition("+")[0] in SUPPORTED:
        return None
    return Refusal(
        f"this plugin supports vLLM {', '.join(SUPPORTED)}, not {__version__}. "
        f"Use vLLM {SUPPORTED[-1]} for EXL3 weights or Engram on disk."
    )


def require_supported() -> None:
    if refusal := objection():
        raise refusal
