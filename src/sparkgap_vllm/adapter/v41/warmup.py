"""Runs every kind of step once before the server is ready, so that no request waits for a kernel to compile.

vLLM's own warm-up sends only prompts of a few tokens. Its kernels have variants for longer chunks, for long contexts,
for prompts beside decoding streams, and for sizes that are or are not multiples of 16.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm import SamplingParams
from vllm.models.deepseek_v4.common.vision import encode_images
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import warmup as stock

from sparkgap_vllm.adapter import log
from sparkgap_vllm.adapter.loader import trim_heap

# One token over and over needs few Engram rows and few experts.
TOKEN = 100
SAMPLINGS: list[dict[str, float]] = [{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "top_p": 0.95}]
# Two odd lengths in a row, so that the context's length is also a multiple of 16 at one time and not at another.
SHORT_CHUNKS = (1, 15, 16, 19, 45, 64, 135, 297, 512)
# Streams' rows come first in a step, and shift the prompt's by an amount that may or may not be aligned.
MOST_STREAMS = 4
IMAGE_GRIDS = ((21, 21), (24, 24))  # in patches


@dataclass
class Stream:
    """A request whose blocks are all given at its start."""

    data: NewRequestData
    computed: int = 0


class Steps:
    """Does the scheduler's job for made-up requests. No block is registered for prefix caching."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._groups = self._runner.kv_cache_config.kv_cache_groups
        self._blocks_for = stock._warmup_block_counter(self._runner)
        self._block_ids = itertools.count(1)  # vLLM keeps block 0 empty.
        self._samplings = itertools.cycle(SAMPLINGS)
        self._open: list[str] = []
        self.count = 0
        # For each number of rows that a decoding stream may have, the most streams in such a step.
        self.widths: dict[int, int] = worker.vllm_config.get_decode_cudagraph_query_lens(self._runner.decode_query_len)

    def fit(self, lengths: Sequence[int]) -> bool:
        """Whether the cache holds requests of these lengths together."""
        blocks = sum(sum(self._distinct_blocks(length)) for length in lengths)
        return bool(max(lengths) < self._runner.max_model_len and blocks < self._runner.kv_cache_config.num_blocks)

    def request(self, prompt: int, reply: int = 0) -> Stream:
        distinct = [list(itertools.islice(self._block_ids, n)) for n in self._distinct_blocks(prompt + reply)]
        # A sliding window reuses the blocks that it has left behind.
        blocks = tuple(
            list(itertools.islice(itertools.cycle(ids), self._blocks_for(prompt + reply, group)))
            for ids, group in zip(distinct, self._groups, strict=True)
        )
        self._open.append(name := f"sparkgap-warmup-{self.count}-{len(self._open)}")
        request = Request(name, tokens := [TOKEN] * prompt, SamplingParams(**next(self._samplings)), None)
        return Stream(NewRequestData.from_request(request, block_ids=blocks, prefill_token_ids=tokens))

    def run(self, decoding: Sequence[Stream] = (), prompt: Stream | None = None, chunk: int = 0, rows: int = 0) -> None:
        """Each decoding stream has `rows` rows, or else the fewest that it may."""
        step, rows = SchedulerOutput.make_empty(), rows or min(self.widths)
        step.num_spec_tokens_to_schedule = drafts = rows - 1
        step.scheduled_spec_decode_tokens = {stream.data.req_id: [0] * drafts for stream in decoding if drafts}
        for stream, tokens in [(stream, rows) for stream in decoding] + ([(prompt, chunk)] if prompt else []):
            if stream.computed:
                cached = step.scheduled_cached_reqs
                cached.req_ids.append(stream.data.req_id)
                cached.new_block_ids.append(None)
                cached.num_computed_tokens.append(stream.computed)
                cached.num_output_tokens.append(int(stream is not prompt))
            else:
                step.scheduled_new_reqs.append(stream.data)
            step.num_scheduled_tokens[stream.data.req_id] = tokens
            step.total_num_scheduled_tokens += tokens
            stream.computed += tokens
        stock._run_step(self._worker.execute_model, self._worker.sample_tokens, step)
        self.count += 1

    def finish(self) -> None:
        """Ends all requests, and takes their blocks back."""
        step = SchedulerOutput.make_empty()
        step.finished_req_ids, self._open = set(self._open), []
        stock._run_step(self._worker.execute_model, None, step)
        self._block_ids = itertools.count(1)

    def _distinct_blocks(self, tokens: int) -> list[int]:
        config = self._worker.vllm_config
        return [min(self._blocks_for(tokens, g), g.max_allocated_blocks_per_request(config)) for g in self._groups]


def is_wanted(config: Any) -> bool:
    """A cache that vLLM sizes afterwards, from the memory that is left, has no blocks to write to yet."""
    return bool(config.kernel_config.enable_jit_warmup and not config.cache_config.enable_extensible_kv_cache)


@torch.inference_mode()
def warm_up(worker: Any) -> None:
    began, runner, steps = time.monotonic(), worker.model_runner, Steps(worker)
    # The scheduler keeps room in a step for each stream's drafts.
    longest = (runner.max_num_tokens - 2 * runner.max_num_reqs * runner.decode_query_len) // 16 * 16
    short = [chunk for chunk in SHORT_CHUNKS if chunk < longest]
    runner.kv_connector.set_disabled(True)
    for length in (*short, *_halves(longest - 1), longest):
        if steps.fit([length]):
            steps.run(prompt=steps.request(length), chunk=length)
            steps.finish()
    _long_prompt(steps, runner, longest, short)
    runner.kv_connector.set_disabled(False)
    if runner.speculator:
        runner.speculator.reset_state()
    if runner.supports_mm_inputs:
        _images(worker.get_model(), worker.device)
    trim_heap()
    log.info("sparkgap: warmed up with %d steps in %.1f s.", steps.count, time.monotonic() - began)


def _halves(tokens: int) -> Iterator[int]:
    while (tokens := tokens // 2) > max(SHORT_CHUNKS):
        yield tokens


def _long_prompt(steps: Steps, runner: Any, longest: int, short: Sequence[int]) -> None:
    """Goes past the context at which the indexers keep only some blocks, and then on beside more and more streams."""
    config = runner.model_config.hf_text_config
    alone = [longest] * (config.candidate_topk_blocks * config.candidate_block_size // longest + 1)
    beside = range(min(runner.max_num_reqs - 1, MOST_STREAMS) + 1)
    reply = len(beside) * (min(steps.widths) * len(short) + sum(steps.widths))
    prompt = runner.decode_query_len + 1
    while True:
        length = sum(alone) + len(beside) * sum(short)
        if steps.fit([length + reply, *[prompt + reply] * (len(beside) - 1)]):
            break
        if alone:
            alone.pop()
        elif len(beside) > 1:
            beside = beside[:-1]
        else:
            return
    long, decoding = steps.request(length, reply), list[Stream]()
    for chunk in alone:
        steps.run(prompt=long, chunk=chunk)
    for streams in beside:
        if streams:
            steps.run(prompt=(stream := steps.request(prompt, reply)), chunk=prompt)
            decoding.append(stream)
            for rows, most_streams in steps.widths.items():
                if streams <= most_streams:
                    steps.run(decoding, rows=rows)
        for chunk in short:
            steps.run(decoding, long, chunk)
    steps.run([long])
    steps.finish()


def _images(model: Any, device: torch.device) -> None:
    side = model.config.vision_patch_size
    dtype = torch.uint8 if model.multimodal_config.mm_device_do_normalize else torch.bfloat16
    for height, width in IMAGE_GRIDS:
        patches = torch.zeros(height * width, 3, side, side, dtype=dtype, device=device)
        encode_images(model.vision, model.aligner, patches, [[height, width]])
