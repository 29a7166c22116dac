"""Random checkpoints with DeepSeek-V4.1's tensor names, dtypes and shard layout, for tests and benchmarks."""

from sparkgap_vllm.synthetic.files import write_checkpoint, write_engram
from sparkgap_vllm.synthetic.sizes import FORTY_LAYERS, SIX_LAYERS, TINY
from sparkgap_vllm.synthetic.tensors import Form

__all__ = ["FORTY_LAYERS", "SIX_LAYERS", "TINY", "Form", "write_checkpoint", "write_engram"]
