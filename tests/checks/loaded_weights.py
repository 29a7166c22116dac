"""Run by vLLM's own Python: prints the bytes of weights that each of two ranks holds once a model is loaded."""

import json
import sys


class Scales:
    def weigh(self):
        return sum(parameter.nbytes for parameter in self.get_model().parameters())


if __name__ == "__main__":
    from vllm import LLM

    options = {"enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 2**26}
    engine = LLM(sys.argv[1], tensor_parallel_size=2, worker_extension_cls="loaded_weights.Scales", **options)
    print("held:", json.dumps(engine.collective_rpc("weigh")), flush=True)
