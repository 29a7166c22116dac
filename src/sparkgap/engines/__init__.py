"""The engines that sparkgap drives."""

from sparkgap.engines.base import Engine
from sparkgap.engines.command import Command
from sparkgap.engines.sglang import Sglang
from sparkgap.engines.tensorfold import TensorFold
from sparkgap.engines.transformers import Transformers
from sparkgap.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "tensorfold": TensorFold(),
    "transformers": Transformers(),
    "command": Command(),
}
