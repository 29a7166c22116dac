"""Boots vLLM in this process, with CUDA graphs, and saves its logits for fixed tokens.

python -m tests.plugin.inside.any_model_on_gpu OUT FOLDER LOAD_FORMAT
"""

import os
import sys

import torch
from vllm import LLM, SamplingParams

PROMPT_LENGTHS = (5, 40, 200)  # for the decode kernels and the prefill kernels
FORCED_TOKEN, DECODE_STEPS = 7, 8


def logits(llm):
    generator = torch.Generator().manual_seed(0)
    prompts = [{"prompt_token_ids": torch.randint(3, 300, (n,), generator=generator).tolist()} for n in PROMPT_LENGTHS]
    sampling = SamplingParams(
        max_tokens=DECODE_STEPS, allowed_token_ids=[FORCED_TOKEN], logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    # One at a time, and then together: three streams leave a row of a graph for four as padding.
    replies = [*(llm.generate(prompt, sampling)[0] for prompt in prompts), *llm.generate(prompts, sampling)]
    phases = {
        "prefill": [row for reply in replies for row in list(reply.prompt_logprobs)[1:]],
        "decode": [row for reply in replies for row in list(reply.outputs[0].logprobs)[1:]],
    }
    return {
        name: torch.tensor([[row[n].logprob for n in sorted(row)] for row in rows]) for name, rows in phases.items()
    }


def compiled_layers_agree(model):
    """Whether each EXL3 dense layer gives its eager result through Inductor, in a replayed CUDA graph."""
    agreed = []
    for name, layer in model.named_modules():
        if name.endswith("proj") and type(layer.quant_method).__name__ == "Exl3LinearMethod":
            x = torch.zeros(4, layer.input_size, dtype=torch.bfloat16, device="cuda")
            compiled, graph = torch.compile(lambda x, layer=layer: layer(x), fullgraph=True), torch.cuda.CUDAGraph()
            compiled(x)
            with torch.cuda.graph(graph):
                out = compiled(x)
            x.normal_()
            graph.replay()
            found, exact = (each[0] if isinstance(each, tuple) else each for each in (out, layer(x)))
            agreed.append(torch.allclose(found, exact, rtol=0.01, atol=0.01))
    return agreed


def main(out, folder, load_format):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    llm = LLM(
        folder,
        load_format=load_format,
        skip_tokenizer_init=True,
        max_logprobs=-1,
        max_model_len=256,
        max_num_seqs=4,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.02,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
    )
    found = logits(llm)
    with torch.no_grad():
        torch.save((found, llm.apply_model(compiled_layers_agree)[0]), out)
    os._exit(0)  # vLLM's clean-up needs a newer torch than it runs on.


if __name__ == "__main__":
    main(*sys.argv[1:])
