"""Boots vLLM with scripted replies and drafts, and saves the logits from which each token of a reply came.

python -m tests.plugin.inside.drafting OUT RUN[,RUN...] --model FOLDER [engine flags]
"""

import contextlib
import os
import sys
import uuid
from collections import defaultdict
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.distributed import get_tp_group, get_world_group
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.models.deepseek_v41.compressor import DeepseekCompressor
from vllm.sampling_params import StructuredOutputsParams

from benchmarks import scripted
from benchmarks.scripted_text import ACCEPTANCE
from sparkgap_vllm.adapter.v41.drafts import dead_rows
from sparkgap_vllm.adapter.v41.drafts.rings import Rings
from sparkgap_vllm.adapter.v41.drafts.speculator import Speculator
from sparkgap_vllm.adapter.v41.fused.layer import FusedLayer
from tests.plugin.inside import logits, standin_nccl

FLAGS = ["--worker-extension-cls", "benchmarks.scripted.Scripted"]
PROSE_TOKENS, FILE_TOKENS, EDIT_EVERY = 96, 240, 80
PROSE_PROMPT = 40  # With copy drafts, vLLM would give 32 tokens or fewer to its attention for decode.
BEGUN = 24  # of a copy, at the end of its prompt
KEPT_LOGITS = 4096  # of each row
# What the one compressor of pairs made of a step's rows. One wrong pair would hardly move the logits.
pooled = torch.zeros(8192, 512, device="cuda" if torch.cuda.is_available() else "cpu")


def pool_and_keep(compressor, *args, pool=DeepseekCompressor.forward, **options):
    latent = pool(compressor, *args, **options)
    if latent is not None and compressor.compress_ratio == 2:
        pooled[: len(latent)] = latent
    return latent


DeepseekCompressor.forward = pool_and_keep


def request(prompt, reply, kind, **sampling):
    script = {"reply": reply, "acceptance": ACCEPTANCE[kind], "script_seed": reply[0]}
    options = {"temperature": 0, "max_tokens": len(reply), "ignore_eos": True, "detokenize": False} | sampling
    return prompt, SamplingParams(extra_args=script, **options)


def prose(seed=0):
    return request(logits.tokens(PROSE_PROMPT, seed), logits.tokens(PROSE_TOKENS, seed + 100), "prose")


def edited(file):
    """Each edit rejects a wide step's later rows."""
    return [token ^ 2 if position % EDIT_EVERY == EDIT_EVERY - 1 else token for position, token in enumerate(file)]


def rewrite(seed=0, before=0):
    file = logits.tokens(FILE_TOKENS, seed + 200)
    return request([*file, *logits.tokens(before + 5, seed), *file[:BEGUN]], edited(file)[BEGUN:], "rewrite")


def one_chunk(seed=0):
    """Prose and then copies with edits. The prompt is so short that every engine takes it whole."""
    file = logits.tokens(PROSE_PROMPT, seed + 300)
    return request(file, [*logits.tokens(PROSE_TOKENS // 2, seed + 400), *edited(5 * file)], "mixed")


def constrained(tokenizer):
    """Its grammar and its penalties make each row's logits depend on the drafts before it."""
    draws = logits.tokens(FILE_TOKENS, 7)
    file = [tokenizer.convert_tokens_to_ids(chr(ord("an"[n % 2]) + draw % 13)) for n, draw in enumerate(draws)]
    reply = [*file[BEGUN:-6], *file[:6]]
    grammar = StructuredOutputsParams(regex="([a-m][n-z])*")
    sampling = {"temperature": 1, "frequency_penalty": 0.5, "structured_outputs": grammar, "detokenize": True}
    return request([*file, *logits.tokens(5, 0), *file[:BEGUN]], reply, "code", **sampling)


def serve(engine, requests, one_by_one=False):
    """The logits of the requests' tokens in order, the real drafter's tokens, and the steps that it took."""
    (worker,) = engine.collective_rpc(lambda worker: worker)
    runner, rows, pairs, drafts, last = worker.model_runner, defaultdict(list), defaultdict(list), {}, []
    sample, propose = runner.sample, scripted.propose
    names = [uuid.UUID(int=number).hex for number in range(len(requests))]  # Both ranks must sort them alike.

    def keeping(owner, name):
        function = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **more: last.append(function(*args, **more)) or last[-1])

    def sample_and_record(hidden_states, batch, grammar):
        _, counts, _ = result = sample(hidden_states, batch, grammar)
        for name, first, count in zip(batch.req_ids, batch.cu_num_logits_np, counts.tolist(), strict=False):
            rows[name[:32]].append(last[-1][first : first + count, :KEPT_LOGITS].float().cpu())
            accepted = batch.logits_indices[first : first + count]
            pairs[name[:32]].append(pooled[accepted].where(batch.positions[accepted, None] % 2 == 1, 0).cpu())
        last.clear()
        return result

    def propose_and_record(speculator, batch, *args, **more):
        tokens = propose(speculator, batch, *args, **more)
        for name, drafted in zip(
            batch.req_ids, tokens.tolist() if more["num_speculative_tokens"] else (), strict=False
        ):
            drafts[name[:32], sum(map(len, rows[name[:32]]))] = drafted
        return tokens

    with (
        keeping(runner.model_state, "compute_sample_logits"),
        keeping(runner.sampler, "apply_sampling_params"),
        mock.patch.object(runner, "sample", sample_and_record),
        mock.patch.object(scripted, "propose", propose_and_record),
    ):
        worker.start_steps("routes")
        for name, (prompt, sampling) in zip(names, requests, strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
            if one_by_one:  # so that no step has more than 64 rows
                engine.step()
        replies = {}
        while engine.has_unfinished_requests():
            replies |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
    assert [replies[name] for name in names] == [sampling.extra_args["reply"] for _, sampling in requests]
    found, pairs = (
        torch.cat([torch.cat(kept[name])[: len(replies[name])] for name in names]) for kept in (rows, pairs)
    )
    return {
        "logits": found,
        "pairs": pairs[pairs.any(1)],
        "drafts": drafts,
        "steps": worker.steps(),
        "counts": worker.draft_counts(),
    }


def unscripted(engine):
    """The model's own greedy reply and its logprobs. It has two tokens to choose from, so some copies are right."""
    (worker,), pair = engine.collective_rpc(lambda worker: worker), logits.tokens(2, 8)
    prompt = 2 * [pair[draw % 2] for draw in logits.tokens(BEGUN, 9)]
    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=1, allowed_token_ids=pair, detokenize=False)
    worker.start_steps()
    engine.add_request("own", {"prompt_token_ids": prompt}, sampling)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    (reply,) = outputs[-1].outputs
    logprobs = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
    return {"tokens": list(reply.token_ids), "logprobs": logprobs, "steps": worker.steps()}


def both_passes(engine):
    """For each result of each layer, the fused pass's errors against vLLM's own on the same inputs, with no graph."""
    (worker,), errors, fused = engine.collective_rpc(lambda worker: worker), defaultdict(list), FusedLayer._forward
    graphs = worker.model_runner.cudagraph_manager, worker.model_runner.speculator.query_cudagraph_manager

    def compared(layer, *args, **more):
        exact, found = layer._stock(*args, **more), fused(layer, *args, **more)
        is_dead = get_moe_padding_mask(len(found[0]))
        is_live = slice(None) if is_dead is None else ~is_dead
        for name, ours, theirs in zip(("output", "streams", "post", "comb", "pre", "mean"), found, exact, strict=True):
            if theirs is not None:
                ours, theirs = (each[is_live].flatten(1).float() for each in (ours, theirs))
                errors[layer._layer.attn.layer_id, name] += ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).tolist()
        return found

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(FusedLayer, "_forward", compared))
        for manager in graphs:
            patches.enter_context(mock.patch.object(manager, "_graphs_captured", False))
        serve(engine, [request(logits.tokens(logits.LONG_PROMPT, 13), logits.tokens(BEGUN, 14), "mixed")])
    return dict(errors)


def masks_differ(engine, mark=dead_rows.mark, verify=dead_rows.DeadRowSampler.__call__):
    """A planted fault: each stream's last live draft loses its experts, but can still be accepted."""
    true_masks = []

    def mark_one_more(batch):
        mark(batch)
        true_masks.append(batch.is_padding.clone())
        batch.is_padding[:-1] |= true_masks[-1][1:]

    def verify_by_true_mask(sampler, step_logits, batch, draft_logits):
        batch.is_padding.copy_(true_masks.pop())
        return verify(sampler, step_logits, batch, draft_logits)

    with (
        mock.patch.object(dead_rows, "mark", mark_one_more),
        mock.patch.object(dead_rows.DeadRowSampler, "__call__", verify_by_true_mask),
    ):
        return serve(engine, [prose()])


def shared_ring(engine, assign=Rings.assign):
    """A planted fault: all streams have one ring."""
    with mock.patch.object(Rings, "assign", lambda rings, slots, *tables: assign(rings, 0 * slots, *tables)):
        return RUNS["two"](engine)


@contextlib.contextmanager
def second_rank_doubts(overwrite=scripted.Drafter.overwrite):
    def doubting(drafter, slots, tokens, confidences):
        overwrite(drafter, slots, tokens, confidences)
        confidences *= 1 - get_tp_group().rank_in_group

    with mock.patch.object(scripted.Drafter, "overwrite", doubting):
        yield


def ranks_differ(engine):
    with second_rank_doubts():
        return serve(engine, [prose()])


def own_confidences(engine):
    """A planted fault: each rank goes by its own. After more than one step the ranks would hang."""

    def own(speculator, streams):
        return speculator.draft_token_confidence_probs[:streams]

    with second_rank_doubts(), mock.patch.object(Speculator, "_first_ranks_confidences", own):
        return serve(engine, [request(logits.tokens(9, 0), logits.tokens(2, 1), "rewrite")])


def raw_drafts(engine):
    """A planted fault: -1 reaches the model. On a CPU that raises, and no other run can follow."""
    with mock.patch.object(dead_rows, "mark", lambda batch: None):
        try:
            serve(engine, [prose()])
        except IndexError as error:
            return str(error)


RUNS = {
    "prose": lambda engine: serve(engine, [prose()]),
    "rewrite": lambda engine: serve(engine, [rewrite()]),
    "both_passes": both_passes,
    "one_chunk": lambda engine: serve(engine, [one_chunk()]),
    "four_chunks": lambda engine: serve(engine, [one_chunk(seed) for seed in range(4)], one_by_one=True),
    "long": lambda engine: serve(engine, [rewrite(before=logits.LONG_PROMPT)]),
    "rewrite_among_four": lambda engine: serve(engine, [rewrite(), *map(prose, range(3))]),
    "long_among_four": lambda engine: serve(engine, [rewrite(before=logits.LONG_PROMPT), *map(prose, range(3))]),
    "two": lambda engine: serve(engine, [rewrite(1), rewrite(2)]),
    "three": lambda engine: serve(engine, [constrained(engine.get_tokenizer()), rewrite(), prose()]),
    "four": lambda engine: serve(engine, [rewrite(3), prose(4), rewrite(5), prose(6)]),
    "constrained": lambda engine: serve(engine, [constrained(engine.get_tokenizer())]),
    **{run.__name__: run for run in (unscripted, masks_differ, shared_ring, ranks_differ, own_confidences, raw_drafts)},
}


def record(flags, out, runs):
    engine, _ = logits.boot([*flags, *FLAGS])
    results = {}
    with torch.inference_mode():
        for run in runs:
            results[run] = RUNS[run](engine)
            torch.save(results, out)  # A later run that fails keeps the earlier ones.
    return engine


if __name__ == "__main__":
    ranks = standin_nccl.install() if "WORLD_SIZE" in os.environ else []
    engine = record([*sys.argv[3:], *ranks], sys.argv[1], sys.argv[2].split(","))  # kept, or it would shut down
    torch.distributed.barrier(get_world_group().cpu_group)
    sys.stdout.flush()
    os._exit(0)  # vLLM's own clean-up fails on a torch older than it asks for.
