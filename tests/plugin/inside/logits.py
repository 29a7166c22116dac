"""Boots vLLM in this process and saves its logits for fixed tokens.

python -m tests.plugin.inside.logits OUT RUN[,RUN...] --model FOLDER [engine flags]
"""

import contextlib
import gc
import os
import sys
import uuid
from unittest import mock

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import get_world_group
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sparkgap_vllm.adapter.loader import Loader
from sparkgap_vllm.adapter.v41 import staging, warmup
from sparkgap_vllm.errors import Refusal
from tests.plugin.inside import engram_faults, memory, standin_nccl

# With chunks of 256 tokens: prompts for a piecewise graph, for each kind of kernel, and of several chunks.
PROMPT_LENGTHS = (5, 7, 30, 60, *range(70, 500, 24))
DECODE_PROMPT, DECODE_STEPS, TRACED_PROMPT = 40, 48, 100
LONG_PROMPT = 4400  # so that the indexers must choose among the tokens
TOKEN_IDS = (1000, 40_000)


def tokens(count, seed):
    return torch.randint(*TOKEN_IDS, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def generate(engine, model, prompt, reply, chunks=1):
    """The logits of each step. The reply is forced, so that all models see the same tokens."""
    seen, compute = [], model.compute_logits

    def record(hidden_states):
        seen.append((logits := compute(hidden_states)).float().cpu())
        logits[:, reply[min(max(len(seen) - chunks, 0), len(reply) - 1)]] = 1e4
        return logits

    with mock.patch.object(model, "compute_logits", record):
        sampling = SamplingParams(temperature=0, max_tokens=len(reply), ignore_eos=True, detokenize=False)
        engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
    assert list(outputs[-1].outputs[0].token_ids) == reply
    return torch.cat(seen)


def measure(engine, model):
    prefill = [generate(engine, model, tokens(length, length), tokens(1, 0))[-1] for length in PROMPT_LENGTHS]
    decode = generate(engine, model, tokens(DECODE_PROMPT, 0), tokens(DECODE_STEPS + 1, 1))[1 : DECODE_STEPS + 1]
    return {"prefill": torch.stack(prefill), "decode": decode}


def after_long_prompt(engine, model):
    prompt = tokens(LONG_PROMPT, 0)
    chunks = len(generate(engine, model, prompt, tokens(1, 0)))
    return generate(engine, model, prompt, tokens(DECODE_STEPS + 1, 1), chunks)[chunks:][:DECODE_STEPS]


def with_reversed_indexers(engine, model):
    queries = [module for name, module in model.named_modules() if name.endswith("indexer.wq_b")]
    with contextlib.ExitStack() as restored:
        for scales in (layer.quant_method.linear.storage.svh for layer in queries):
            restored.callback(scales.neg_().neg_)
        return after_long_prompt(engine, model)


def trace(engine, model):
    """Each part's output in one eager prefill, to show where two models part."""
    outputs = {}

    def keeping(name):
        return lambda module, inputs, out: outputs.update({name: out.flatten(1).float().cpu()})

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith((".engram", ".attn", ".ffn")) and ".layers." in name:
                hooks.enter_context(module.register_forward_hook(keeping(name.partition(".layers.")[2])))
        generate(engine, model, tokens(TRACED_PROMPT, 0), tokens(1, 0))
    return outputs


def warm_up(engine, model):
    """The plugin's, which these boots leave out along with vLLM's."""
    engine.collective_rpc(warmup.warm_up)


def with_changed_hash_arguments(engine, model):
    """How the engine ends if the plugin's call of the hash differs from the model's. No other run can follow."""
    in_image = staging.image_sentinel_mask
    # The tokens before a step count as an image's, so only the decode steps are wrong.
    with mock.patch.object(staging, "image_sentinel_mask", lambda ids: in_image(ids) | (ids.dim() == 2)):
        try:
            generate(engine, model, tokens(DECODE_PROMPT, 2), tokens(DECODE_STEPS + 1, 1))
        except Refusal as refusal:
            return str(refusal)


def swap_wo_a_slices(model):
    for layer in model.language_model.model.layers:
        storage = layer.attn.wo_a.quant_method.linear.storage
        for tensor in (storage.suh, storage.svh, storage.trellises[0].panels):
            slices = tensor.view(storage.parts, -1)
            slices[:2] = slices[:2].flip(0)


@contextlib.contextmanager
def swapped_slices(model):
    swap_wo_a_slices(model)
    torch.accelerator.synchronize()
    yield
    swap_wo_a_slices(model)
    torch.accelerator.synchronize()


FAULTS = {fault.__name__: fault for fault in (swapped_slices, engram_faults.wrong_row_offset, engram_faults.stale_rows)}
OTHER_RUNS = {
    run.__name__: run
    for run in (trace, warm_up, after_long_prompt, with_reversed_indexers, with_changed_hash_arguments)
}
for name in ("running_ahead", "with_slow_reader", "with_reader_paused", "with_failing_disk", "with_dead_reader"):
    OTHER_RUNS[name] = getattr(engram_faults, name)


def boot(flags):
    gc.collect()  # An earlier engine that was collected during this boot would take the new process groups with it.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(map(str, flags)))
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    return engine, *engine.apply_model(lambda model: model)


def boot_watching_memory(flags, load_weights=Loader.load_weights):
    """Also gives the host memory that the plugin's loader took above the idle engine's."""
    peaks = [0]

    def watched(*args):
        load_weights(*args)
        peaks.append(memory.peak())

    with mock.patch.object(Loader, "load_weights", watched):
        return *boot(flags), max(peaks) - memory.held()


def record(engine, model, out, runs, **results):
    results["graphs"] = engine.vllm_config.compilation_config.cudagraph_mode.name
    with torch.inference_mode():
        for run in runs:
            with FAULTS.get(run, contextlib.nullcontext)(model):
                results[run] = OTHER_RUNS.get(run, measure)(engine, model)
            torch.save(results, out)  # A later run that fails keeps the earlier ones.


if __name__ == "__main__":
    ranks = standin_nccl.install() if "WORLD_SIZE" in os.environ else []
    *booted, loading_bytes = boot_watching_memory([*sys.argv[3:], *ranks])
    record(*booted, sys.argv[1], sys.argv[2].split(","), loading_bytes=loading_bytes)
    torch.distributed.barrier(get_world_group().cpu_group)
    sys.stdout.flush()
    os._exit(0)  # vLLM's own clean-up fails on a torch older than it asks for.
