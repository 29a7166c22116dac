"""Takes two requests through the model state and the Engram layers, step by step, as vLLM's runner would."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from vllm.models.deepseek_v41.common.mm_preprocess import image_sentinel_mask
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states import init_model_state

from tests.plugin.inside.standins import IMAGE_TOKEN

CPU = torch.device("cpu")
PROMPT_TOKENS = {3: 14, 1: 3}  # by the request's slot in the runner
# Each request's slot, first position and tokens. Decode steps check five drafts, and keep some of them.
STEPS = {
    "first chunk": [(3, 0, 5)],
    "chunk that ends inside an image": [(3, 5, 4)],
    "last chunk beside a new request": [(1, 0, 3), (3, 9, 5)],
    "decode": [(1, 3, 6), (3, 14, 6)],
    "decode after rejected drafts": [(3, 16, 6)],
}
PADDED_TOKENS = 13


def model_state(worker):
    worker.config.model_config.multimodal_config = None  # The image encoder's runner needs a GPU.
    return init_model_state(worker.config, worker.model, None, CPU)


def batch_of(step, history, buffers, generator):
    slots, firsts, counts = np.array(step, np.int32).T
    for slot, first, count in step:
        if first >= PROMPT_TOKENS[slot]:
            history[slot, first : first + count] = torch.randint(900, (count,), generator=generator)
    batch = InputBatch.make_dummy(len(step), int(counts.sum()), buffers)
    batch.input_ids[:] = torch.cat([history[slot, first : first + count] for slot, first, count in step])
    batch.positions[:] = torch.cat([torch.arange(first, first + count) for _, first, count in step])
    batch.query_start_loc[1:] = torch.from_numpy(counts.cumsum())
    prompts = np.array([PROMPT_TOKENS[slot] for slot in slots])
    return replace(
        batch,
        input_ids=buffers.input_ids[:PADDED_TOKENS],
        positions=buffers.positions[:PADDED_TOKENS],
        num_tokens_after_padding=PADDED_TOKENS,
        idx_mapping=torch.from_numpy(slots).long(),
        idx_mapping_np=slots,
        req_ids=list(map(str, slots)),
        num_scheduled_tokens=counts,
        prefill_len_np=prompts,
        num_computed_prefill_tokens_np=np.minimum(firsts, prompts),
        is_prefilling_np=firsts < prompts,
        has_prefill=bool((firsts < prompts).any()),
    )


def run(worker, state):
    generator, buffers = torch.Generator().manual_seed(0), InputBuffers(4, 64, CPU)
    history = torch.randint(900, (4, 32), dtype=torch.int32, generator=generator)
    history[3, 7:11] = IMAGE_TOKEN
    requests = SimpleNamespace(all_token_ids=SimpleNamespace(gpu=history))
    staging = getattr(worker.model, "engram_rows", None)
    for slot, length in PROMPT_TOKENS.items() if staging else ():
        staging.ahead.add(str(slot), history[slot, :length].tolist())
    for name, step in STEPS.items():
        batch = batch_of(step, history, buffers, generator)
        state.preprocess_state(batch, None, None, None)
        before = reads(staging)
        lookback = state.prepare_inputs(batch, requests)["lookback_token_ids"]
        waited_for = reads(staging) - before
        hashes, images = hashed(worker.backbone.engram_hash, batch, lookback)
        for index, engram in enumerate(layer.engram for layer in worker.backbone.layers if layer.engram):
            engram.prepare_embeddings(hashes[:, index])
            rows = engram.embed(hashes[:, index])[: batch.num_tokens].clone()
            projected = engram.wkv(rows[~images].flatten(1)).float()
            yield {"name": name, "rows": rows, "projected": projected, "reads waited for": waited_for}


def reads(staging):
    """Waits until the reading ahead is over, as it would be while the GPU works on the step before."""
    if not staging:
        return 0
    while staging.counters()["rows_to_read_ahead"]:
        time.sleep(0.001)
    return staging.counters()["reads"]


def hashed(hash_state, batch, lookback):
    """As in the model's forward pass, which sees the padding too."""
    images, history = image_sentinel_mask(batch.input_ids), (lookback, image_sentinel_mask(lookback))
    hashes = hash_state(batch.input_ids, batch.positions, batch.query_start_loc, images, *history)
    return hashes, images[: batch.num_tokens]
