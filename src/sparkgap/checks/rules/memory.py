"""Whether the memory plan fits, and what would. Only sizes that are known make an error; estimates make a warning."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from sparkgap.checks.context import RecipeContext
from sparkgap.checks.memory_plan import (
    SPARK_SYSTEM_BYTES,
    Choice,
    MemoryPlan,
    available_bytes,
    fraction_bytes,
    kv_token_bytes,
    longest_request,
    make_memory_plan,
    ranks_per_node,
    request_bytes,
)
from sparkgap.checks.rules.preflight import held_beside
from sparkgap.checks.rules.recipe.checkpoint import MOST_SPARKS, exl3_misfit, undivided
from sparkgap.checks.rules.registry import RuleSet
from sparkgap.cluster.node import describe
from sparkgap.core.finding import Finding
from sparkgap.core.value import gib
from sparkgap.engines.vllm import Vllm

SHORTEST_CONTEXT = 4096
# Flags with which the weights in memory may be fewer than those in the files.
SHRINKING = ("--quantization", "--cpu-offload-gb", "--offload-backend", "--data-parallel-size", "--dp-size", "--config")
STAGING_SHARE = 0.8

# From the gravest to the least. Only the first that is found is reported, since the others follow from it.
shortage_rule = RuleSet[[RecipeContext, MemoryPlan]]()
memory_rule = RuleSet[[RecipeContext, MemoryPlan]]()


def findings(ctx: RecipeContext, memory: MemoryPlan) -> list[Finding]:
    engine = ctx.recipe.engine
    return [*islice(shortage_rule.run(engine, ctx, memory), 1), *memory_rule.run(engine, ctx, memory)]


def most_bytes(ctx: RecipeContext) -> int:
    """What a rank could have if nothing ran but the other deployments."""
    left = min(node.facts.bytes_left_by_others for node in ctx.survey.nodes)
    return max(available_bytes(ctx), (left - SPARK_SYSTEM_BYTES * ctx.on_sparks) // ranks_per_node(ctx))


def _resident_bytes(memory: MemoryPlan) -> int:
    """The weights, and Engram's tables unless they stay on disk."""
    return memory.weights_bytes_per_rank + (0 if memory.engram_on_disk else memory.engram_bytes)


def _sizes_are_sure(ctx: RecipeContext) -> bool:
    overridden = ctx.options.table("--hf-overrides").keys() & {"num_hidden_layers", "text_config"}
    shrinks = [flag for flag in SHRINKING if ctx.options.has(flag) and ctx.options.text(flag) != "1"]
    # On a checkpoint that is quantized already, the flag only names its method.
    unexplained = set(shrinks) - ({"--quantization"} if ctx.shape.quantization else set())
    return ctx.engine.splits_weights and not (unexplained or overridden)


@shortage_rule("memory-does-not-fit")
def _too_large(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    fixed_pool = ctx.options.count("pool_bytes")
    needed, most = _resident_bytes(memory) + fixed_pool, most_bytes(ctx)
    if memory.available_bytes is None or needed <= most:
        return
    sizes = {"weights": memory.weights_bytes_per_rank, "KV cache": fixed_pool}
    sizes["Engram's tables, in memory"] = _resident_bytes(memory) - memory.weights_bytes_per_rank
    # Another program may map its weights from disk, but not so on a Spark's GPU.
    sure = _sizes_are_sure(ctx) or (ctx.on_sparks and bool(ctx.family.title) and not ctx.engine.splits_weights)
    yield Finding(
        id="memory-does-not-fit",
        severity="error" if sure else "warning",
        message=f"The model does not fit: each rank needs at least {gib(needed)}, and can have {gib(most)}.",
        evidence="; ".join(f"{gib(size)} of {what}" for what, size in sizes.items() if size),
        fix=what_would_fit(ctx, memory),
    )


@shortage_rule("memory-fraction-too-low")
def _fraction_too_low(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if (given := ctx.options.first("fraction")) and 0 < fraction_bytes(ctx) <= memory.weights_bytes_per_rank:
        yield Finding(
            id="memory-fraction-too-low",
            severity="error" if _sizes_are_sure(ctx) else "warning",
            message=f"{given} allows {gib(fraction_bytes(ctx))}, and the weights alone take"
            f" {gib(memory.weights_bytes_per_rank)}.",
            fix="raise it, so that a KV cache fits beside them.",
        )


@shortage_rule("kv-pool-too-small", engines=[Vllm])
def _pool_too_small(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    """vLLM does not start unless one request of the whole context fits its pool."""
    usual, least = kv_token_bytes(ctx, ctx.recipe.tensor_ranks)
    needed = request_bytes(ctx, Choice.of(ctx))
    if not memory.context or memory.kv_bytes >= needed:
        return
    held = _round_down(longest_request(ctx, memory.kv_bytes, usual))
    fixed = ctx.options.count("pool_bytes")
    sharded = ctx.options.text("--decode-context-parallel-size", "-dcp") not in ("", "1")
    sure = 0 < fixed < least * memory.context and bool(ctx.options.count("context")) and not sharded
    yield Finding(
        id="kv-pool-too-small",
        severity="error" if sure and _sizes_are_sure(ctx) else "warning",
        message=f"A context of {memory.context:,} tokens takes about {gib(needed)} of KV cache,"
        f" and the pool has {'' if fixed else 'about '}{gib(memory.kv_bytes)}.",
        fix=f"raise {'--kv-cache-memory-bytes' if fixed else '--gpu-memory-utilization'}, or "
        + (f"lower the context to {held}." if held else "add nodes."),
    )


@shortage_rule("memory-tight")
def _tight(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if memory.headroom_bytes is not None and memory.headroom_bytes < 0:
        yield Finding(
            id="memory-tight",
            severity="warning",
            message=f"At its fullest a rank may need {gib(-memory.headroom_bytes)} more than the guard's floor leaves"
            f" of the {gib(memory.available_bytes or 0)} available.",
            evidence=f"{gib(_resident_bytes(memory))} of weights; {gib(memory.kv_bytes)} of KV cache;"
            f" about {gib(memory.workspace_bytes)} of workspace",
            fix=what_would_fit(ctx, memory),
        )


@shortage_rule("prompts-limited")
def _prompts_limited(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    if memory.prompt_tokens:
        yield Finding(
            id="prompts-limited",
            severity="info",
            message=f"Memory leaves room for {_round_down(memory.prompt_tokens):,} prompt tokens at most, of a context"
            f" of {memory.context:,}. The gateway refuses a longer prompt.",
            evidence="Once it serves, `sparkgap status` shows the true limit.",
            fix="none is needed. If you lower the context to that limit, clients will shorten their history in time.",
        )


@memory_rule("memory-beside")
def _beside(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    """Says what the neighbours hold, and refuses to take what one of them needs for its next start."""
    taken = memory.rank_bytes * ranks_per_node(ctx) if memory.available_bytes is not None else 0
    for rank, node in enumerate(ctx.survey.nodes):
        facts, name = node.facts, describe(rank, node.host)
        left = facts.bytes_left_by_others - SPARK_SYSTEM_BYTES * node.is_spark - taken
        for other in (each for each in ctx.survey.neighbours if each.name in facts.beside):
            if 0 < (needed := other.plan.common.min_avail_gib * 2**30) > (room := left + facts.beside[other.name]):
                yield Finding(
                    id="memory-beside",
                    severity="error",
                    message=f"{name}: beside this model, {other.name} could not start again after a crash.",
                    evidence=f"It needs {gib(needed)} available, and would have {gib(max(0, room))}.",
                    fix=f"use a smaller model or context, or lower `min_avail_gib` of {other.name}.",
                )
        if facts.beside:
            yield Finding(id="memory-beside", severity="info", message=f"{name}: {held_beside(facts)}", fix="")


@memory_rule("loader-staging")
def _loader(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[Finding]:
    crowded = ctx.on_sparks and memory.weights_bytes_per_rank > STAGING_SHARE * most_bytes(ctx)
    if crowded and ctx.options.text("--load-format") == "fastsafetensors":
        message = "fastsafetensors stages whole shards beside the weights, which leave too little room for that."
        yield Finding(id="loader-staging", severity="warning", message=message, fix="use another --load-format.")


def _round_down(tokens: int) -> int:
    """Returns a context that every engine takes. TensorFold needs a multiple of 4096."""
    step = SHORTEST_CONTEXT if tokens >= SHORTEST_CONTEXT else 1024
    return tokens // step * step


def what_would_fit(ctx: RecipeContext, memory: MemoryPlan) -> str:
    ways = list(_ways(ctx, memory))
    if not ways:
        return "use a smaller model, or a pack with fewer bits."
    return f"this would fit: {ways[0]}." if len(ways) == 1 else f"any of these would fit: {'; '.join(ways)}."


def _ways(ctx: RecipeContext, memory: MemoryPlan) -> Iterator[str]:
    now, short = Choice.of(ctx), -(memory.headroom_bytes or 0)
    if short <= most_bytes(ctx) - (memory.available_bytes or 0):
        yield f"{gib(short)} more available, by stopping other programs"
    for name, size in ctx.survey.nodes[0].facts.beside.items():
        if short <= size:
            yield f"the memory of {name}, after `sparkgap down --name {name}`"
    if context := _longest_context(ctx, now):
        yield f"a context of {context:,} tokens"
    if short < memory.kv_bytes and ctx.options.count("pool_bytes"):
        yield f"--kv-cache-memory-bytes {(memory.kv_bytes - short) // 2**20}M"
    elif short < memory.kv_bytes and (share := fraction_bytes(ctx)):
        yield f"a memory fraction of {int(100 * (share - short) / ctx.total_bytes) / 100}"
    if _fits(ctx, now):
        return  # Only its pool is too large, which more nodes would not change.
    on_disk = replace(now, engram_on_disk=True)
    with_disk = " with Engram on disk" if memory.engram_bytes and not now.engram_on_disk else ""
    if with_disk and _fits(ctx, on_disk):
        yield "Engram on disk, as the catalog's V4.1 recipes have it"
    elif nodes := _fewest_nodes(ctx, on_disk):
        yield f"{nodes} nodes{with_disk}"
    if ctx.family.smaller and ctx.on_sparks and ctx.recipe.nodes > 1 and ctx.shape.quantization != "exl3":
        yield ctx.family.smaller


def _fits(ctx: RecipeContext, choice: Choice) -> bool:
    memory = make_memory_plan(ctx, choice)
    # A pool that is sized by a fraction shrinks to nothing before the plan overflows, and can be made smaller.
    spare = memory.kv_bytes - request_bytes(ctx, choice)
    return (memory.headroom_bytes or 0) + (spare if fraction_bytes(ctx) else 0) >= 0


def _longest_context(ctx: RecipeContext, now: Choice) -> int:
    context = 1 << max(0, now.context - 1).bit_length()
    while (context := context // 2) >= SHORTEST_CONTEXT:
        memory = make_memory_plan(ctx, replace(now, context=context))
        if memory.fits and memory.kv_tokens and memory.kv_bytes >= request_bytes(ctx, replace(now, context=context)):
            return context
    return 0


def _fewest_nodes(ctx: RecipeContext, choice: Choice) -> int:
    if not ctx.engine.multi_node or ctx.recipe.tensor_ranks * ctx.recipe.pipeline_parallel_size != ctx.recipe.nodes:
        return 0
    for ranks in range(choice.tensor_ranks + 1, MOST_SPARKS + 1):
        divides = not (undivided(ctx, ranks) or exl3_misfit(ctx, ranks))
        if divides and _fits(ctx, replace(choice, tensor_ranks=ranks)):
            return ranks * ctx.recipe.pipeline_parallel_size
    return 0
