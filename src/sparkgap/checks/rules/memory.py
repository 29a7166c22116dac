"""Whether the memory plan fits, and what would. Only sizes that are known make an error; estimates make a warning."""

from collections.abc import Iterator
from dataclasses import replace

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import (
    Choice,
    MemoryPlan,
    fraction_bytes,
    kv_token_bytes,
    longest_request,
    make_memory_plan,
    most_bytes,
    request_bytes,
)
from sparkgap.checks.rules.model import MOST_SPARKS, exl3_misfit, undivided
from sparkgap.core.finding import Finding
from sparkgap.core.value import gib

SHORTEST_CONTEXT = 4096
# Flags with which the weights in memory may be fewer than those in the files.
SHRINKING = ("--quantization", "--cpu-offload-gb", "--offload-backend", "--data-parallel-size", "--dp-size", "--config")
STAGING_SHARE = 0.8


def findings(case: RecipeContext, memory: MemoryPlan) -> list[Finding]:
    """The gravest shortage only, since the lesser ones follow from it."""
    rules = (_too_large, _fraction_too_low, _pool_too_small, _tight, _prompts_limited)
    gravest = next((found for rule in rules for found in rule(case, memory)), None)
    return [*([gravest] if gravest else []), *_loader(case, memory)]


def _sizes_are_sure(case: RecipeContext) -> bool:
    overridden = case.options.table("--hf-overrides").keys() & {"num_hidden_layers", "text_config"}
    shrinks = [flag for flag in SHRINKING if case.options.has(flag) and case.options.text(flag) != "1"]
    # On a checkpoint that is quantized already, the flag only names its method.
    unexplained = set(shrinks) - ({"--quantization"} if case.shape.quantization else set())
    return case.splits_weights and not (unexplained or overridden)


def _too_large(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    fixed_pool = case.options.count("pool_bytes")
    if memory.available_bytes is None or (needed := memory.resident_bytes + fixed_pool) <= (most := most_bytes(case)):
        return
    sizes = {"weights": memory.weights_bytes_per_rank, "KV cache": fixed_pool}
    sizes["Engram's tables, in memory"] = memory.resident_bytes - memory.weights_bytes_per_rank
    # Another program may map its weights from disk, but not so on a Spark's GPU.
    sure = _sizes_are_sure(case) or (case.on_sparks and bool(case.family.title) and not case.splits_weights)
    yield Finding(
        id="memory-does-not-fit",
        severity="error" if sure else "warning",
        message=f"The model does not fit: each rank needs at least {gib(needed)}, and can have {gib(most)}.",
        evidence="; ".join(f"{gib(size)} of {what}" for what, size in sizes.items() if size),
        fix=what_would_fit(case, memory),
    )


def _fraction_too_low(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if (given := case.options.first("fraction")) and 0 < fraction_bytes(case) <= memory.weights_bytes_per_rank:
        yield Finding(
            id="memory-fraction-too-low",
            severity="error" if _sizes_are_sure(case) else "warning",
            message=f"{given} allows {gib(fraction_bytes(case))}, and the weights alone take"
            f" {gib(memory.weights_bytes_per_rank)}.",
            fix="raise it, so that a KV cache fits beside them.",
        )


def _pool_too_small(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    """vLLM does not start unless one request of the whole context fits its pool."""
    usual, least = kv_token_bytes(case, case.recipe.tensor_ranks)
    needed = request_bytes(case, Choice.of(case))
    if case.engine != "vllm" or not memory.context or memory.kv_bytes >= needed:
        return
    held = _round_down(longest_request(case, memory.kv_bytes, usual))
    fixed = case.options.count("pool_bytes")
    sharded = case.options.text("--decode-context-parallel-size", "-dcp") not in ("", "1")
    sure = 0 < fixed < least * memory.context and bool(case.options.count("context")) and not sharded
    yield Finding(
        id="kv-pool-too-small",
        severity="error" if sure and _sizes_are_sure(case) else "warning",
        message=f"A context of {memory.context:,} tokens takes about {gib(needed)} of KV cache,"
        f" and the pool has {'' if fixed else 'about '}{gib(memory.kv_bytes)}.",
        fix=f"raise {'--kv-cache-memory-bytes' if fixed else '--gpu-memory-utilization'}, or "
        + (f"lower the context to {held}." if held else "add nodes."),
    )


def _tight(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if memory.headroom_bytes is not None and memory.headroom_bytes < 0:
        yield Finding(
            id="memory-tight",
            severity="warning",
            message=f"At its fullest a rank may need {gib(-memory.headroom_bytes)} more than the guard's floor leaves"
            f" of the {gib(memory.available_bytes or 0)} available.",
            evidence=f"{gib(memory.resident_bytes)} of weights; {gib(memory.kv_bytes)} of KV cache;"
            f" about {gib(memory.workspace_bytes)} of workspace",
            fix=what_would_fit(case, memory),
        )


def _prompts_limited(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if memory.prompt_tokens:
        yield Finding(
            id="prompts-limited",
            severity="info",
            message=f"Memory leaves room for {_round_down(memory.prompt_tokens):,} prompt tokens at most, of a context"
            f" of {memory.context:,}. The gateway refuses a longer prompt.",
            evidence="Once it serves, `sparkgap status` shows the true limit.",
            fix="nothing, or lower the context to that limit, so that clients compact their history in time.",
        )


def _loader(case: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    crowded = case.on_sparks and memory.weights_bytes_per_rank > STAGING_SHARE * most_bytes(case)
    if crowded and case.options.text("--load-format") == "fastsafetensors":
        message = "fastsafetensors stages whole shards beside the weights, which leave too little room for that."
        yield Finding(id="loader-staging", severity="warning", message=message, fix="use another --load-format.")


def _round_down(tokens: int) -> int:
    return tokens // 1024 * 1024


def what_would_fit(case: RecipeContext, memory: MemoryPlan) -> str:
    ways = list(_ways(case, memory))
    if not ways:
        return "use a smaller model, or a pack with fewer bits."
    return f"this would fit: {ways[0]}." if len(ways) == 1 else f"any of these would fit: {'; '.join(ways)}."


def _ways(case: RecipeContext, memory: MemoryPlan) -> Iterator[str]:
    now, short = Choice.of(case), -(memory.headroom_bytes or 0)
    if short <= most_bytes(case) - (memory.available_bytes or 0):
        yield f"{gib(short)} more available, by stopping other programs"
    if context := _longest_context(case, now):
        yield f"a context of {context:,} tokens"
    if short < memory.kv_bytes and case.options.count("pool_bytes"):
        yield f"--kv-cache-memory-bytes {(memory.kv_bytes - short) // 2**20}M"
    elif short < memory.kv_bytes and (share := fraction_bytes(case)):
        total = min(node.facts.total_bytes for node in case.survey.nodes)
        yield f"a memory fraction of {int(100 * (share - short) / total) / 100}"
    if _fits(case, now):
        return  # Only its pool is too large, which more nodes would not change.
    on_disk = replace(now, engram_on_disk=True)
    with_disk = " with Engram on disk" if memory.engram_bytes and not now.engram_on_disk else ""
    if with_disk and _fits(case, on_disk):
        yield "Engram on disk, as the catalog's V4.1 recipes have it"
    elif nodes := _fewest_nodes(case, on_disk):
        yield f"{nodes} nodes{with_disk}"
    if case.family.smaller and case.on_sparks and case.recipe.nodes > 1 and case.shape.quantization != "exl3":
        yield case.family.smaller


def _fits(case: RecipeContext, choice: Choice) -> bool:
    memory = make_memory_plan(case, choice)
    # A pool that is sized by a fraction shrinks to nothing before the plan overflows, and can be made smaller.
    spare = memory.kv_bytes - request_bytes(case, choice)
    return (memory.headroom_bytes or 0) + (spare if fraction_bytes(case) else 0) >= 0


def _longest_context(case: RecipeContext, now: Choice) -> int:
    context = 1 << max(0, now.context - 1).bit_length()
    while (context := context // 2) >= SHORTEST_CONTEXT:
        memory = make_memory_plan(case, replace(now, context=context))
        if memory.fits and memory.kv_tokens and memory.kv_bytes >= request_bytes(case, replace(now, context=context)):
            return context
    return 0


def _fewest_nodes(case: RecipeContext, choice: Choice) -> int:
    if (
        case.engine == "transformers"
        or case.recipe.tensor_ranks * case.recipe.pipeline_parallel_size != case.recipe.nodes
    ):
        return 0
    for ranks in range(choice.tensor_ranks + 1, MOST_SPARKS + 1):
        divides = not (undivided(case, ranks) or exl3_misfit(case, ranks))
        if divides and _fits(case, replace(choice, tensor_ranks=ranks)):
            return ranks * case.recipe.pipeline_parallel_size
    return 0
