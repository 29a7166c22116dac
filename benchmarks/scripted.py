"""An extension of vLLM's worker that forces replies and scripts the drafter, for requests from `scripted_text.body`.

The model and the drafter still run in full. vLLM's trace replay then overwrites the sampled tokens, and one small
kernel overwrites DSpark's drafts and confidences. Nothing waits for the GPU until `steps` is called. vLLM imports this
before it loads the model.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, wraps
from statistics import mean
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.nvidia.model_state import DeepseekV41ModelState
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.trace_replay import TraceReplayState
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from benchmarks import scripted_text
from sparkgap_vllm.exl3.batch import Batch
from sparkgap_vllm.exl3.storage import Storage

add_requests, sample, propose = GPUModelRunner.add_requests, GPUModelRunner.sample, DFlashSpeculator.propose
prepare_capture, begin_batch = DeepseekV41ModelState.prepare_dummy_inputs, Batch.__init__
# By streams, rows and layer, the tensor into which a CUDA graph writes its experts. Keeping it adds no kernel.
routes: dict[tuple[int, int], dict[Storage, torch.Tensor]] = defaultdict(dict)


class Drafter:
    """The scripts of the running requests, on the GPU."""

    def __init__(self, requests: Any, block: int) -> None:
        shape, self._requests = (requests.max_num_reqs, scripted_text.LONGEST_REPLY, block), requests
        self._tokens = torch.zeros(shape, dtype=torch.int64, device=requests.device)
        self._confidences = torch.zeros(shape, dtype=torch.float32, device=requests.device)
        self._lengths = torch.zeros(requests.max_num_reqs, dtype=torch.int32, device=requests.device)

    def add(self, slot: int, script: dict[str, Any]) -> None:
        self._lengths[slot].fill_(len(script["reply"]) if "acceptance" in script else 0)
        if "acceptance" in script:
            drawn = scripted_text.drafter(script["reply"], script["acceptance"], script["script_seed"])
            for table, values in zip((self._tokens, self._confidences), drawn, strict=True):
                async_tensor_h2d(values[:, : table.shape[2]].copy(), out=table[slot, : len(values)])

    def overwrite(self, slots: torch.Tensor, tokens: torch.Tensor, confidences: torch.Tensor) -> None:
        _, longest, block = self._tokens.shape
        script = self._tokens, self._confidences, self._lengths
        lengths = self._requests.total_len.gpu, self._requests.prompt_len.gpu
        _overwrite[(len(slots),)](tokens, confidences, slots, *script, *lengths, longest, block, num_warps=1)


@triton.jit
def _overwrite(
    tokens, confidences, slots, script, chances, lengths, totals, prompts, LONGEST: tl.constexpr, BLOCK: tl.constexpr
):
    stream, draft = tl.program_id(0), tl.arange(0, 16)
    slot = tl.load(slots + stream)
    replied = tl.load(totals + slot) - tl.load(prompts + slot)
    if replied < tl.load(lengths + slot):
        source, to, mask = (slot * LONGEST + replied) * BLOCK + draft, stream * BLOCK + draft, draft < BLOCK
        tl.store(tokens + to, tl.load(script + source, mask=mask), mask=mask)
        tl.store(confidences + to, tl.load(chances + source, mask=mask), mask=mask)


@dataclass
class Step:
    streams: int
    rows: int
    sampled: torch.Tensor
    is_dead: torch.Tensor
    experts: torch.Tensor | None  # [layers, rows, choices]
    drafter_passes: int = 0

    @cached_property
    def live_rows(self) -> int:
        return self.rows - int(self.is_dead.sum())

    @cached_property
    def distinct_experts(self) -> float | None:
        return None if self.experts is None else mean(len(ids[ids >= 0].unique()) for ids in self.experts.cpu())


@dataclass
class State:
    drafter: Drafter | None = None
    capturing: tuple[int, int] = (0, 0)
    steps: list[Step] | None = None  # None while they are not recorded
    with_routes: bool = False
    last_step: Step | None = None


state = State()


def adding_scripts(runner: Any, step: Any) -> None:
    """All is made at the first scripted request, so it adds nothing to a server's memory before that."""
    scripts = {request.req_id: request.sampling_params.extra_args or {} for request in step.scheduled_new_reqs}
    for request in step.scheduled_new_reqs:
        if reply := scripts[request.req_id].get("reply"):
            request.sampling_params.trace_decode_token_ids = reply
            if not runner.sampler.trace_replay_state:
                runner.sampler.trace_replay_state = TraceReplayState(runner.req_states)
                state.drafter = runner.speculator and Drafter(
                    runner.req_states, runner.speculator.num_speculative_steps
                )
    add_requests(runner, step)
    for name, script in scripts.items() if state.drafter else ():
        state.drafter.add(runner.req_states.req_id_to_index[name], script)


@wraps(propose)  # The plugin checks vLLM's signatures.
def proposing_the_script(speculator: Any, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    tokens = propose(speculator, input_batch, *args, **kwargs)
    if kwargs["num_speculative_tokens"] and not kwargs.get("dummy_run"):
        if state.last_step:
            state.last_step.drafter_passes += 1
        if state.drafter:
            state.drafter.overwrite(input_batch.idx_mapping, tokens, speculator.draft_token_confidence_probs)
    return tokens


def recording_steps(runner: Any, hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
    output, sampled, rejected = sample(runner, hidden_states, batch, grammar)
    state.last_step = None
    if state.steps is not None and not batch.has_prefill:
        top_k = runner.model_config.hf_text_config.num_experts_per_tok  # The drafter's layers choose fewer.
        graph = routes.get((batch.num_reqs_after_padding, batch.num_tokens_after_padding), {})
        is_graph = state.with_routes and graph and len(set(batch.num_scheduled_tokens)) == 1
        experts = torch.stack([ids for ids in graph.values() if ids.shape[1] == top_k]) if is_graph else None
        state.last_step = Step(
            batch.num_reqs, batch.num_tokens, sampled, batch.is_padding[: batch.num_tokens].clone(), experts
        )
        state.steps.append(state.last_step)
    return output, sampled, rejected


@wraps(prepare_capture)
def noting_the_graph(model_state: Any, num_reqs: int, num_tokens: int) -> Any:
    state.capturing = num_reqs, num_tokens
    return prepare_capture(model_state, num_reqs, num_tokens)


def keeping_routes(batch: Batch, layer: Storage, rows: int, ids: torch.Tensor | None = None) -> None:
    # Decode steps replay whole graphs. vLLM captures piecewise ones of the same sizes for prompts.
    is_capturing = ids is not None and ids.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_capturing and get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
        routes[state.capturing][layer] = ids
    begin_batch(batch, layer, rows, ids)


GPUModelRunner.add_requests, GPUModelRunner.sample = adding_scripts, recording_steps
DFlashSpeculator.propose, Batch.__init__ = proposing_the_script, keeping_routes
DeepseekV41ModelState.prepare_dummy_inputs = noting_the_graph


def _grouped(steps: list[Step], key: Any) -> list[tuple[Any, list[Step]]]:
    groups = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    return sorted(groups.items())


def _experts(steps: list[Step]) -> dict[str, Any]:
    known = [count for step in steps if (count := step.distinct_experts) is not None]
    return {"steps": len(steps), "distinct_experts": mean(known) if known else None}


class Scripted:
    def start_steps(self: Any, routes: str = "") -> None:
        """With any `routes`, a step also keeps its choice of experts, which takes one small copy."""
        state.steps, state.with_routes = [], bool(routes)

    def steps(self: Any) -> list[dict[str, Any]]:
        """The decode steps since `start_steps`, by their streams and rows. Experts are a mean over the layers."""
        steps, state.steps, found = state.steps, None, []
        for (streams, rows), group in _grouped(steps, lambda step: (step.streams, step.rows)):
            tokens = int(torch.cat([step.sampled for step in group]).sum())
            by_live_rows = _grouped(group, lambda step: step.live_rows)
            found.append(
                {"streams": streams, "rows": rows, "tokens": tokens, "accepted": tokens - streams * len(group)}
                | {"live_rows": sum(live * len(some) for live, some in by_live_rows) / len(group)}
                | {"drafter_passes": sum(step.drafter_passes for step in group), **_experts(group)}
                | {"by_live_rows": {live: _experts(some) for live, some in by_live_rows}}
            )
        return found

    def draft_counts(self: Any) -> dict[str, dict[str, float]]:
        """The plugin's own counts of predicted and accepted drafts, if it drafts."""
        tally = getattr(self.model_runner.speculator, "tally", None)
        return {source: counts._asdict() for source, counts in tally.counts().items()} if tally else {}
