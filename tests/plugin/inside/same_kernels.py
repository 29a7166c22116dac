"""Like `drafting`, but with the kernels fixed that vLLM would pick by a step's rows. Each rounds in its own way."""

import runpy

from vllm.models.deepseek_v41.compressor import DeepseekV4CompressorKVScoreLinear
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere import sparse_mla

if __name__ == "__main__":
    DeepseekV4CompressorKVScoreLinear.forward = lambda layer, x: (x.double() @ layer.weight.double().T).float()
    sparse_mla.default_splits = lambda *_: 2
    runpy.run_module("tests.plugin.inside.drafting", run_name="__main__")
