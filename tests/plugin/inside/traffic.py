"""Requests for the whole engine on the CPU."""

from tests.plugin.inside import whole

# isort: split
from unittest import mock

import torch
from PIL import Image
from vllm import SamplingParams
from vllm.forward_context import get_forward_context

from sparkgap_vllm.adapter.v41 import warmup
from sparkgap_vllm.adapter.v41.engram_layer import DiskEngram
from sparkgap_vllm.checkpoint.shards import tensors_in
from sparkgap_vllm.engram import tables
from tests.plugin import standin_mailbox
from tests.plugin.inside import logits
from tests.plugin.inside.standins import IMAGE_TOKEN

FLAGS = [*whole.FLAGS, "--max-model-len", "1024", "--max-num-batched-tokens", "128", "--max-num-seqs", "4"]
logits.TOKEN_IDS = (10, 900)


def record_logits(argv, out, runs):
    """What the GPU tests record, for fewer tokens."""
    logits.PROMPT_LENGTHS, logits.DECODE_PROMPT, logits.DECODE_STEPS, logits.TRACED_PROMPT = (5, 7), 4, 3, 5
    logits.record(*logits.boot(["--model", *argv, *FLAGS, "--language-model-only"]), out, runs)
    return torch.load(out)


def whole_table(table):
    values, scales = table.values.read().float(), table.scales.read().float()
    return (values * scales.repeat_interleave(tables.VALUES_PER_SCALE, 1)).bfloat16()


def serve(argv, engram):
    """vLLM's counters, and for each step and Engram layer whether it got the rows that the model's hashes ask for."""
    vision = ["--mm-encoder-attn-backend", "TORCH_SDPA", "--skip-mm-profiling"]
    vision += ["--hf-overrides", '{"vision_min_pixels": 0, "candidate_topk_blocks": 8}']
    with standin_mailbox.installed():
        engine, model = logits.boot(["--model", *argv, *FLAGS, *vision])
    exact = [whole_table(table) for table in tables.find(tensors_in(engram), engram, model.config)]
    agreed, forward = [], DiskEngram.forward

    def compare(layer, streams, hashes, is_text):
        live = ~get_forward_context().is_padding
        agreed.append(
            live.any() and torch.equal(layer.embed(hashes)[live], exact[layer.layer_hash_index][hashes[live]])
        )
        return forward(layer, streams, hashes, is_text)

    with mock.patch.object(DiskEngram, "forward", compare):
        # Without CUDA graphs the plugin does not warm up by itself. Here it has fewer sizes.
        with mock.patch.multiple(warmup, SHORT_CHUNKS=(19,), MOST_STREAMS=1, IMAGE_GRIDS=((3, 3),)):
            engine.collective_rpc(warmup.warm_up)
        send_requests(engine)
    assert engine.vllm_config.scheduler_config.async_scheduling
    model.engram_rows.mailboxes.stop()
    return {metric.name: metric.value for metric in engine.get_metrics() if hasattr(metric, "value")}, agreed


def send_requests(engine):
    def add(name, prompt, **more):
        sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
        engine.add_request(name, {"prompt_token_ids": prompt, **more}, sampling)

    def finish():
        while engine.has_unfinished_requests():
            engine.step()

    add("three chunks", long := logits.tokens(300, 0))
    add("shorter than an n-gram", logits.tokens(2, 1))
    finish()
    add("cached prefix", long[:290] + logits.tokens(9, 2))
    add("image", [*logits.tokens(5, 3), IMAGE_TOKEN, 11], multi_modal_data={"image": Image.new("RGB", (64, 64))})
    for _ in range(5):
        engine.step()
    engine.reset_prefix_cache(reset_running_requests=True)  # preempts them
    finish()
