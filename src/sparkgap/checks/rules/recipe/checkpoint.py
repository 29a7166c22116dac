"""Rules that compare the recipe with the checkpoint."""

import re
from collections.abc import Iterator

from sparkgap.checkpoint.contents import CONFIG, ENGRAM_TABLE
from sparkgap.checkpoint.split import BY_INPUT, is_split
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.rules.recipe.common import plugin_engram, recipe_rule, refusal_severity
from sparkgap.core.finding import Finding, Severity
from sparkgap.engines.sglang import Sglang
from sparkgap.engines.tensorfold import TensorFold

FAULT_IDS = {"missing": "shard-missing", "damaged": "shard-damaged", "config": "config-damaged"}
LISTED_FAULTS = 3
# Load formats that read the shards which the index names.
PLAIN_LOADERS = ("", "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "b12x", "sparkgap")
OTHER_WEIGHTS = re.compile(r"(pytorch_model.*\.bin|.*\.gguf|.*\.pth?|(.*/)?consolidated.*\.safetensors)")
EXL3_BLOCK, EXL3_TILE = 128, 16
MOST_SPARKS = 8
# The last dated image that may have a b12x from before it took 1e-20.
LAST_STRICT_MHC_IMAGE = "20260904"
# The label `tf.patches` of TensorFold's published image, whose converter widens F16 but not BF16.
PUBLISHED_TENSORFOLD = "7c9bf5d36350"
WIDENED_TENSOR = ".attn.indexer.weights_proj.weight"


def _config_severity(ctx: RecipeContext) -> Severity:
    """For a refusal that rests on config.json, which these flags may replace with a file that is not read."""
    replaced = ctx.options.has("--config", "--hf-config-path", "--decrypted-config-file")
    return "warning" if replaced or ctx.options.text("--config-format") == "mistral" else refusal_severity(ctx)


def _expert_ranks(ctx: RecipeContext) -> int:
    """Ranks that hold whole experts, each a share of them."""
    everywhere = ctx.options.has("--enable-expert-parallel")
    return ctx.recipe.tensor_ranks if everywhere else ctx.options.count("expert_ranks") or 1


def _is_on(ctx: RecipeContext, variable: str) -> bool:
    return ctx.options.env.get(variable, "").strip().lower() not in ("", "0", "false", "off", "no")


def _file_names(ctx: RecipeContext) -> list[str]:
    return [file.name for file in ctx.survey.model.files] if ctx.survey.model else []


def _is_surely_read(ctx: RecipeContext, kind: str) -> bool:
    """Whether the engine will trip over a fault of this kind."""
    if ctx.engine.runs_any_program and not (ctx.shape.model_type and ctx.family.title):
        return False  # Any program may be given any folder, but none is given DeepSeek to leave it unread.
    if kind == "config":
        return not ctx.options.has("--hf-config-path")
    names = _file_names(ctx)
    # Weights that were saved anew often lie beside the old index, which then is not read.
    others = any(map(OTHER_WEIGHTS.fullmatch, [*names, *ctx.plan.ranks[0].argv]))
    if others or (kind == "missing" and "model.safetensors" in names):
        return False
    return ctx.options.text("--load-format") in PLAIN_LOADERS


@recipe_rule("model-incomplete")
def looks_like_a_model(ctx: RecipeContext) -> Iterator[Finding]:
    names = [name for name in _file_names(ctx) if "/" not in name]
    if ctx.engine.runs_any_program or not _file_names(ctx) or any(map(OTHER_WEIGHTS.fullmatch, names)):
        return
    weights = ctx.options.text("--load-format") == "dummy" or any(".safetensors" in name for name in names)
    if absent := [what for what, there in ((CONFIG, CONFIG in names), ("weights", weights)) if not there]:
        yield Finding(
            id="model-incomplete",
            severity="warning",
            message=f"{ctx.recipe.model} has no {' and no '.join(absent)} at its top.",
            fix="set `model` to the folder that holds both; in the hub's cache that is snapshots/COMMIT.",
        )


@recipe_rule(*FAULT_IDS.values())
def whole_files(ctx: RecipeContext) -> Iterator[Finding]:
    for kind, name in FAULT_IDS.items():
        faults = [fault for fault in ctx.contents.faults if fault.kind == kind]
        if not faults or (kind != "config" and ctx.options.text("--load-format") == "dummy"):
            continue
        # `model_files` may leave shards out on purpose.
        chosen = kind == "missing" and bool(ctx.recipe.model_files)
        more = [fault.message for fault in faults[1 : 1 + LISTED_FAULTS]]
        more += [f"And {left} more."] if (left := len(faults) - 1 - len(more)) else []
        yield Finding(
            id=name,
            severity="error" if _is_surely_read(ctx, kind) and not chosen else "warning",
            message=f"{ctx.recipe.model}: {faults[0].message}",
            evidence="\n".join(more),
            fix="widen `model_files`, if the engine needs them." if chosen else faults[0].fix,
        )


def undivided(ctx: RecipeContext, ranks: int) -> list[str]:
    """What tensor parallelism cannot deal evenly to this many ranks."""
    shape = ctx.shape
    counts = {"attention heads": shape.heads, "output groups": shape.number("o_groups")}
    if ranks % (shape.kv_heads or 1):  # Fewer KV heads than ranks are copied.
        counts["KV heads"] = shape.kv_heads * (shape.kv_heads != shape.heads)
    return [f"{count} {what}" for what, count in counts.items() if count % ranks]


def _other_counts(ctx: RecipeContext, counts: list[int]) -> str:
    """A Spark has one GPU, so the ranks cannot change without the nodes."""
    listed = " or ".join(filter(None, [", ".join(map(str, counts[:-1])), *map(str, counts[-1:])]))
    rest = "`required_nodes`" if ctx.uses_plugin else "`required_nodes` or `pipeline_parallel_size`"
    return f"set `tensor_parallel_size` to {listed}, and {rest} to match."


@recipe_rule("heads-not-divisible")
def heads_against_ranks(ctx: RecipeContext) -> Iterator[Finding]:
    ranks, options = ctx.recipe.tensor_ranks, ctx.options
    if not ctx.engine.splits_weights or options.has("--enable-dp-attention") or not (uneven := undivided(ctx, ranks)):
        return
    pads = ctx.uses_b12x or _is_on(ctx, "DSV41_TP_PAD")
    counts = [count for count in range(1, MOST_SPARKS + 1) if not undivided(ctx, count)]
    yield Finding(
        id="heads-not-divisible",
        severity="warning" if pads else _config_severity(ctx),
        message=f"The model's {' and '.join(uneven)} do not divide among {ranks} ranks.",
        evidence="This launch works only if its image pads them, as some forks do." if pads else "",
        fix=f"{_other_counts(ctx, counts)} If the image pads, add --set waive=heads-not-divisible.",
    )


@recipe_rule("experts-not-divisible")
def experts_against_ranks(ctx: RecipeContext) -> Iterator[Finding]:
    shape, ranks = ctx.shape, _expert_ranks(ctx)
    counts = [shape.experts, shape.number("dspark_n_routed_experts") if ctx.draft_method else 0]
    if not (uneven := next((count for count in counts if count % ranks), 0)):
        return
    # vLLM deals most models' experts unevenly, and redundant experts or padding may make up the count.
    made_up = ctx.uses_b12x or any(re.search("redundant|eplb", given.name) for given in ctx.options.flags)
    strict = (ctx.engine.splits_experts_evenly or ctx.family.title) and uneven == shape.experts and not made_up
    yield Finding(
        id="experts-not-divisible",
        severity=_config_severity(ctx) if strict else "warning",
        message=f"{uneven} experts do not divide among {ranks} ranks of expert parallelism.",
        fix="turn expert parallelism off, or use a number of ranks that divides them.",
    )


def exl3_misfit(ctx: RecipeContext, ranks: int, expert_ranks: int = 1) -> tuple[str, int, int] | None:
    """A matrix that would be cut inside a block: its name, the width to cut, and the number of pieces."""
    # For other models than V4.1 the plugin cuts a dense layer anywhere, and deals an expert's blocks out unevenly.
    cuts_unevenly = ctx.uses_plugin and not ctx.shape.is_v41
    for group in ctx.contents.groups:
        if group.name.endswith(".trellis") and len(group.shape) == 3 and is_split(group.name):
            pieces = max(1, ranks // expert_ranks) if ".experts." in group.name else ranks
            width = EXL3_TILE * group.shape[0 if BY_INPUT.search(group.name) else 1]
            if cuts_unevenly and (".experts." not in group.name or width >= pieces * EXL3_BLOCK):
                continue
            # Engines pad the vocabulary, and deal `wo_a`'s slices out whole.
            if width % (pieces * EXL3_BLOCK) and pieces > 1 and not re.search(r"head\.|\.slice\.", group.name):
                return group.name, width, pieces
    return None


@recipe_rule("exl3-block-split")
def exl3_blocks(ctx: RecipeContext) -> Iterator[Finding]:
    if not ctx.engine.splits_weights or not (misfit := exl3_misfit(ctx, ctx.recipe.tensor_ranks, _expert_ranks(ctx))):
        return
    name, width, pieces = misfit
    counts = [count for count in range(1, MOST_SPARKS + 1) if not (exl3_misfit(ctx, count) or undivided(ctx, count))]
    yield Finding(
        id="exl3-block-split",
        severity="error",
        message=f"An EXL3 matrix can be cut only at multiples of 128, and {width} over {pieces} ranks is"
        f" {width / pieces:g}.",
        evidence=name,
        fix=f"{_other_counts(ctx, counts)} If the image cuts unevenly, add --set waive=exl3-block-split.",
    )


@recipe_rule("context-too-long")
def context_against_model(ctx: RecipeContext) -> Iterator[Finding]:
    asked, longest = ctx.options.count("context"), ctx.shape.context
    if not 0 < longest < asked or ctx.options.has("--rope-scaling"):
        return
    forced = _is_on(ctx, ctx.engine.long_context_variable)
    yield Finding(
        id="context-too-long",
        severity="warning" if forced else _config_severity(ctx),
        message=f"{ctx.options.first('context')} is longer than the model's {longest:,} tokens.",
        evidence="The engine is told to allow it, but answers past that length may be nonsense." if forced else "",
        fix=f"make it {longest} or less.",
    )


@recipe_rule("parser-mismatch", "parser-missing")
def parsers_against_family(ctx: RecipeContext) -> Iterator[Finding]:
    for flag, wanted in ctx.family.parsers.get(ctx.engine.name, {}).items():
        given = ctx.options.text(flag)
        effect = "tool calls may arrive as text" if "reasoning" not in flag else "its thinking may be in the answer"
        if given not in (wanted, "auto", ""):
            message = f"{flag} {given} is not {ctx.family.title}'s, so {effect}."
            yield Finding(id="parser-mismatch", severity="warning", message=message, fix=f"use {flag} {wanted}.")
        elif not given and flag.endswith("parser") and not ctx.options.has("--config"):
            message = f"No {flag} is given, so {effect}."
            yield Finding(id="parser-missing", severity="warning", message=message, fix=f"add {flag} {wanted}.")


@recipe_rule("engram-missing")
def engram_tables(ctx: RecipeContext) -> Iterator[Finding]:
    stored = any(ENGRAM_TABLE in group.name for group in ctx.contents.groups)
    named = plugin_engram(ctx) if ctx.uses_plugin else ctx.engram_on_disk
    if ctx.shape.text.get("engram_layer_ids") and ctx.contents.complete and not (stored or named):
        yield Finding(
            id="engram-missing",
            severity="warning",
            message="This pack leaves Engram's tables out, and the recipe does not say where they are.",
            fix="start from a V4.1 recipe of the catalog, and name this pack with --set pack=.",
        )


@recipe_rule("mhc-epsilon")
def fused_mhc(ctx: RecipeContext) -> Iterator[Finding]:
    epsilon = ctx.shape.text.get("rms_norm_eps")
    if not _is_on(ctx, "VLLM_USE_B12X_MHC") or epsilon in (None, 1e-6, 1e-5):
        return
    dated = re.search(r":[\w.-]*?(20\d{6})", ctx.recipe.docker_image.partition("@")[0])
    severity: Severity = "info" if dated and dated[1] > LAST_STRICT_MHC_IMAGE and epsilon == 1e-20 else "warning"
    yield Finding(
        id="mhc-epsilon",
        severity=severity,
        message=f"VLLM_USE_B12X_MHC is on, and the model's rms_norm_eps is {epsilon}, not 1e-06.",
        evidence="b12x's fused mHC kernel refused 1e-20 until September 2026.",
        fix="set VLLM_USE_B12X_MHC to 0, unless the image is newer than that.",
    )


@recipe_rule("expandable-segments", engines=[Sglang])
def allocator(ctx: RecipeContext) -> Iterator[Finding]:
    expandable = "expandable_segments:true" in ctx.options.env.get("PYTORCH_CUDA_ALLOC_CONF", "").lower()
    if expandable and ctx.shape.is_v41:
        message = "expandable_segments:True has made DeepSeek-V4.1 on SGLang answer with NaN."
        fix = "set PYTORCH_CUDA_ALLOC_CONF to expandable_segments:False."
        yield Finding(id="expandable-segments", severity="warning", message=message, fix=fix)


@recipe_rule("pack-not-convertible", engines=[TensorFold])
def pack_converts(ctx: RecipeContext) -> Iterator[Finding]:
    """The converter would find this out only after the whole download. An overlay may have replaced the tensors."""
    names = [each.name for each in ctx.contents.groups if each.name.endswith(WIDENED_TENSOR) and each.dtype == "BF16"]
    if names and ctx.recipe.image_labels.get("tf.patches") == PUBLISHED_TENSORFOLD:
        yield Finding(
            id="pack-not-convertible",
            severity="warning" if ctx.survey.common.overlay else "error",
            message="The published TensorFold image cannot convert this pack: the indexer's projections are BF16.",
            evidence=", ".join(names[:LISTED_FAULTS]),
            fix="name a later build with the `image` setting, or use the recipe deepseek-v4.1-flash-vllm.",
        )
