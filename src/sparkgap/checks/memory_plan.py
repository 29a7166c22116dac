"""What each rank will hold, and how fast the memory's bandwidth lets it decode."""

from collections import Counter
from dataclasses import dataclass

from sparkgap.checkpoint.shape import positive
from sparkgap.checkpoint.split import Layout, Part, bytes_per_step
from sparkgap.checks.context import RecipeContext
from sparkgap.core.value import Value
from sparkgap.recipes.common import ADMISSION_MARGIN

GIB = 2**30
SPARK_BANDWIDTH = 273e9
# What a Spark's system keeps with nothing else running.
SPARK_SYSTEM_BYTES = 3 * GIB
# Beyond weights and cache: activations and graphs, which an engine's fraction covers, then its processes and NCCL.
GPU_WORKSPACE_BYTES, GPU_PROCESS_BYTES = 3 * GIB, 5 * GIB
CPU_WORKSPACE_BYTES = GIB
PLUGIN_STREAM_BYTES = 16 * 2**20
# V4.1 with the plugin takes this much more. Several ranks add one of vLLM's processes (measured) and NCCL (a guess).
PLUGIN_RANK_BYTES, PLUGIN_GROUP_BYTES = 600 * 2**20, 1500 * 2**20
# That is with steps of 4,096 tokens. Each further token of a step adds this much, or without `in_place` this much.
PLUGIN_STEP_TOKENS, IN_PLACE_TOKEN_BYTES, PLUGIN_STEP_TOKEN_BYTES = 4096, 100 * 2**10, 280 * 2**10
# Copy drafts take a step from 24 rows to 64, each with a float for every token in the indexers, and keep four contexts.
COPY_DRAFT_BYTES, COPY_DRAFT_TOKEN_BYTES = 40 * 2**20, 4 * (40 + 4)
VLLM_BATCH_TOKENS = 8192
# A server that cannot take a prompt this long does not fit, whatever the gateway turns away.
SHORT_PROMPT_TOKENS = 32768
FLOAT_BITS = {"float32": 32, "float": 32, "bfloat16": 16, "float16": 16, "half": 16}
# Types in which every layer keeps a key and a value for every token, unless it has a window.
PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


class MemoryPlan(Value):
    """Sizes are of one rank. What a node has is shared among its ranks, and is of the node that has least."""

    ranks: int
    weights_bytes_per_rank: int  # without Engram's tables
    weights_by_part: dict[str, int]
    engram_bytes: int
    engram_on_disk: bool
    context: int  # 0: whatever the pool holds
    kv_bytes: int
    kv_tokens: int | None
    workspace_bytes: int
    prompt_tokens: int | None  # the longest that memory allows, if that is less than the context
    floor_bytes: int  # of the memory guard
    # None where the weights go to a GPU with memory of its own.
    available_bytes: int | None
    headroom_bytes: int | None
    step_bytes: int
    step_rows: int
    verify_step_bytes: int
    # None off a Spark, where the bandwidth is not known.
    bound_tok_s: float | None
    bound_steps_s: float | None

    @property
    def rank_bytes(self) -> int:
        """All that a rank holds at its fullest."""
        engram = 0 if self.engram_on_disk else self.engram_bytes
        return self.weights_bytes_per_rank + engram + self.kv_bytes + self.workspace_bytes

    @property
    def fits(self) -> bool:
        return self.headroom_bytes is None or self.headroom_bytes >= 0


@dataclass(frozen=True)
class Choice:
    """What may be changed to make a launch fit."""

    tensor_ranks: int
    context: int
    engram_on_disk: bool

    @classmethod
    def of(cls, ctx: RecipeContext) -> "Choice":
        default = positive(ctx.plan.settings.get("context")) or ctx.shape.context
        context = ctx.options.count("context") if ctx.options.first("context") else default
        return cls(ctx.recipe.tensor_ranks, context, ctx.engram_on_disk)


def ranks_per_node(ctx: RecipeContext) -> int:
    return max(1, ctx.recipe.tensor_ranks * ctx.recipe.pipeline_parallel_size // ctx.recipe.nodes)


def available_bytes(ctx: RecipeContext) -> int:
    """Our own ranks are about to give their memory back. Those of other deployments keep theirs."""
    nodes = [surveyed.facts for surveyed in ctx.survey.nodes]
    idle = SPARK_SYSTEM_BYTES if ctx.on_sparks else 0
    least = min(node.bytes_left_by_others - idle if node.has_ranks else node.available_bytes for node in nodes)
    return least // ranks_per_node(ctx)


def fraction_bytes(ctx: RecipeContext) -> int:
    """The share of a Spark that the engine fills, with a KV pool of whatever the weights leave; else 0."""
    if not (ctx.on_sparks and ctx.engine.splits_weights) or ctx.options.count("pool_bytes") or _fits_cache(ctx):
        return 0
    if share_gib := ctx.options.number("share_gib"):
        return int(share_gib * GIB)
    fraction = ctx.options.number("fraction") or ctx.engine.default_memory_fraction
    return int(fraction * ctx.total_bytes)


def _plugin_does(ctx: RecipeContext, option: str) -> bool:
    return ctx.uses_plugin and ctx.options.table("--model-loader-extra-config").get(option) is True


def _fits_cache(ctx: RecipeContext) -> bool:
    return _plugin_does(ctx, "fit_cache")


def _engram_cache_bytes(ctx: RecipeContext) -> int:
    return ctx.uses_plugin * positive(ctx.options.table("--model-loader-extra-config").get("engram_cache_mib")) * 2**20


def _copies_drafts(ctx: RecipeContext) -> bool:
    spec = ctx.options.table("--speculative-config")
    is_off = isinstance(options := spec.get("speculator_options"), dict) and options.get("copy_drafts") == 0
    return spec.get("method") == "sparkgap" and spec.get("draft_sample_method") != "probabilistic" and not is_off


def _float_bits(ctx: RecipeContext) -> int:
    if ctx.shape.quantization or ctx.family.title:
        return 0
    # With `auto`, vLLM and SGLang halve float32.
    return FLOAT_BITS.get(ctx.options.text("--dtype"), 16 if ctx.engine.splits_weights else 0)


def _weights(ctx: RecipeContext, choice: Choice) -> Counter[Part]:
    text_only = ctx.options.has("--language-model-only") or ctx.options.table("--limit-mm-per-prompt") == {"image": 0}
    stages, drafts = ctx.recipe.pipeline_parallel_size, bool(ctx.draft_method)
    return ctx.weights(Layout(choice.tensor_ranks, stages, drafts, not text_only, _float_bits(ctx))).copy()


def kv_token_bytes(ctx: RecipeContext, tensor_ranks: int) -> tuple[int, int]:
    """What a token of the pool costs a rank: as a rule, and at the least. 0 is unknown."""
    shape, stages = ctx.shape, ctx.recipe.pipeline_parallel_size
    if known := ctx.family.kv_bytes:
        packed = ctx.uses_b12x and shape.is_v41
        return known.get("least" if packed else ctx.engine.name, known["least"]) // stages, known["least"] // stages
    layers = kinds.count("full_attention") if isinstance(kinds := shape.text.get("layer_types"), list) else shape.layers
    if isinstance(pattern := shape.text.get("hybrid_override_pattern"), str):
        layers = pattern.count("*")
    if latent := shape.number("kv_lora_rank"):
        values = latent + shape.number("qk_rope_head_dim")
    else:
        values = 2 * max(1, shape.kv_heads // tensor_ranks) * shape.head_size
    cache_type = ctx.options.text("--kv-cache-dtype") or "auto"
    usual = layers * values * (max(16, _float_bits(ctx)) if cache_type == "auto" else 8) // 8 // stages
    plain = shape.model_type in PLAIN_ATTENTION and not (shape.number("sliding_window") or shape.quantization)
    return usual, usual if plain and cache_type == "auto" else 0


def window_bytes(ctx: RecipeContext) -> int:
    """What vLLM wants of the pool for a request of any length."""
    batch = min(ctx.options.count("batch_tokens") or VLLM_BATCH_TOKENS, VLLM_BATCH_TOKENS)
    reserve = ctx.family.window_bytes.get(ctx.engine.name, 0)
    return reserve * batch // VLLM_BATCH_TOKENS // ctx.recipe.pipeline_parallel_size


def request_bytes(ctx: RecipeContext, choice: Choice) -> int:
    """What one request of the whole context takes of the pool."""
    return window_bytes(ctx) + kv_token_bytes(ctx, choice.tensor_ranks)[0] * choice.context


def longest_request(ctx: RecipeContext, pool: int, token_bytes: int) -> int:
    return max(0, pool - window_bytes(ctx)) // token_bytes if token_bytes else 0


def _pool_tokens(ctx: RecipeContext, context: int, pool: int, token_bytes: int) -> int:
    """As vLLM counts them: the context, times the requests of that length that fit."""
    longest = longest_request(ctx, pool, token_bytes)
    context = context or min(longest, ctx.shape.context or longest)
    if not (window_bytes(ctx) and 0 < context <= longest):
        return longest
    return context * pool // (window_bytes(ctx) + context * token_bytes)


def _prompt_tokens(ctx: RecipeContext, context: int, spare: int | None) -> int:
    """The longest prompt that reaches the engine: the gateway refuses one that would cross the guard's floor."""
    common = ctx.plan.common
    if spare is None or not (common.prompt_kib and common.admission and common.memguard_gib):
        return context
    affordable = int(min(context, spare / (common.prompt_kib * 1024 * ADMISSION_MARGIN)))
    return min(context, max(SHORT_PROMPT_TOKENS, affordable))


def _pool_bytes(ctx: RecipeContext, choice: Choice, token_bytes: int, taken: int) -> int:
    fixed, context, least = ctx.options.count("pool_bytes"), choice.context, request_bytes(ctx, choice)
    if _fits_cache(ctx) and fixed < least:  # as sparkgap_vllm.adapter.v41.cache does
        tokens = context if fixed else max(context, min(ctx.streams * context, ctx.shape.context))
        return least + ctx.streams * PLUGIN_STREAM_BYTES + token_bytes * (tokens - context)
    if fixed:
        return fixed
    capped = ctx.options.count("pool_tokens") * token_bytes
    if share := fraction_bytes(ctx):
        left = max(0, share - taken)
        return min(left, capped or left)
    # Another program's `--pool` usually follows its context.
    follows = ctx.options.count("pool_tokens") == Choice.of(ctx).context
    return least if follows or not capped else capped


def make_memory_plan(ctx: RecipeContext, choice: Choice | None = None) -> MemoryPlan:
    choice, common = choice or Choice.of(ctx), ctx.plan.common
    parts = _weights(ctx, choice)
    engram = parts.pop("engram", 0)
    weights = parts.total()

    on_gpu = any(node.facts.gpus for node in ctx.survey.nodes)
    token_bytes, _ = kv_token_bytes(ctx, choice.tensor_ranks)
    # vLLM's indexer has room for 40 contexts, or for 16 long ones. The plugin cuts that to one.
    contexts = 1 if ctx.uses_plugin else 40 if choice.context <= 2**18 else 16
    indexer = ctx.family.indexer_bytes.get(ctx.engine.name, 0) * choice.context * contexts
    inside = indexer + (GPU_WORKSPACE_BYTES if on_gpu else CPU_WORKSPACE_BYTES)
    inside += ctx.family.b12x_bytes.get(ctx.engine.name, 0) if ctx.uses_b12x else 0
    pool = _pool_bytes(ctx, choice, token_bytes, weights + inside)
    workspace = inside + GPU_PROCESS_BYTES * on_gpu
    if on_gpu and ctx.uses_plugin and ctx.shape.is_v41:
        workspace += PLUGIN_RANK_BYTES + PLUGIN_GROUP_BYTES * (choice.tensor_ranks > 1)
        step_tokens = ctx.options.count("batch_tokens") or VLLM_BATCH_TOKENS
        step_token_bytes = IN_PLACE_TOKEN_BYTES if _plugin_does(ctx, "in_place") else PLUGIN_STEP_TOKEN_BYTES
        workspace += step_token_bytes * max(0, step_tokens - PLUGIN_STEP_TOKENS)
        workspace += (COPY_DRAFT_BYTES + COPY_DRAFT_TOKEN_BYTES * choice.context) * _copies_drafts(ctx)
    workspace += _engram_cache_bytes(ctx) * choice.engram_on_disk

    floor = int(common.memguard_gib * GIB) // ranks_per_node(ctx)
    available = available_bytes(ctx) if ctx.on_sparks or not on_gpu else None
    needed = weights + (0 if choice.engram_on_disk else engram) + pool + workspace + floor
    prompt = _prompt_tokens(ctx, choice.context, None if available is None else available - needed)
    for_prompts = int(common.prompt_kib * 1024 * prompt)

    step, verify_step = (bytes_per_step(parts, ctx.shape, rows) for rows in (1, ctx.drafts + 1))
    # The stages of a pipeline read one after another.
    bandwidth = SPARK_BANDWIDTH / ctx.recipe.pipeline_parallel_size if ctx.on_sparks and step else None
    return MemoryPlan(
        ranks=choice.tensor_ranks * ctx.recipe.pipeline_parallel_size,
        weights_bytes_per_rank=weights,
        weights_by_part={part: size for part, size in parts.most_common() if size},
        engram_bytes=engram,
        engram_on_disk=choice.engram_on_disk and bool(engram or ctx.shape.text.get("engram_layer_ids")),
        context=choice.context,
        kv_bytes=pool,
        kv_tokens=_pool_tokens(ctx, choice.context, pool, token_bytes) if token_bytes else None,
        workspace_bytes=workspace + for_prompts,
        prompt_tokens=prompt if prompt < choice.context else None,
        floor_bytes=floor,
        available_bytes=available,
        headroom_bytes=None if available is None else available - needed - for_prompts,
        step_bytes=step,
        step_rows=ctx.drafts + 1,
        verify_step_bytes=verify_step,
        bound_tok_s=bandwidth and round(bandwidth / step, 1),
        bound_steps_s=bandwidth and round(bandwidth / verify_step, 1),
    )
