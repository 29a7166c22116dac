"""Rules that hold the recipe against the checkpoint. To add one, write a function and name it in RULES."""

import re
from collections.abc import Iterator

from sparkgap.checkpoint.contents import CONFIG, ENGRAM_TABLE
from sparkgap.checkpoint.split import BY_INPUT, is_split
from sparkgap.checks.context import RecipeContext, Rule
from sparkgap.core.finding import Finding, Severity

FAULT_IDS = {"missing": "shard-missing", "damaged": "shard-damaged", "config": "config-damaged"}
LISTED_FAULTS = 3
# Load formats that read the shards which the index names.
PLAIN_LOADERS = ("", "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "b12x", "sparkgap")
OTHER_WEIGHTS = re.compile(r"(pytorch_model.*\.bin|.*\.gguf|.*\.pth?|(.*/)?consolidated.*\.safetensors)")
EXL3_BLOCK, EXL3_TILE = 128, 16
MOST_SPARKS = 8
LONGER_CONTEXT = {"vllm": "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "sglang": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"}
# The last dated image that may have a b12x from before it took 1e-20.
LAST_STRICT_MHC_IMAGE = "20260904"


def _file_names(case: RecipeContext) -> list[str]:
    return [file.name for file in case.survey.model.files] if case.survey.model else []


def _is_surely_read(case: RecipeContext, kind: str) -> bool:
    """Whether the engine will trip over a fault of this kind."""
    if case.engine == "command" and not (case.shape.model_type and case.family.title):
        return False  # Any program may be given any folder, but none is given DeepSeek to leave it unread.
    if kind == "config":
        return not case.options.has("--hf-config-path")
    names = _file_names(case)
    # Weights that were saved anew often lie beside the old index, which then is not read.
    others = any(map(OTHER_WEIGHTS.fullmatch, [*names, *case.plan.ranks[0].argv]))
    if others or (kind == "missing" and "model.safetensors" in names):
        return False
    return case.options.text("--load-format") in PLAIN_LOADERS


def looks_like_a_model(case: RecipeContext) -> Iterator[Finding]:
    names = [name for name in _file_names(case) if "/" not in name]
    if case.engine == "command" or not _file_names(case) or any(map(OTHER_WEIGHTS.fullmatch, names)):
        return
    weights = case.options.text("--load-format") == "dummy" or any(".safetensors" in name for name in names)
    if absent := [what for what, there in ((CONFIG, CONFIG in names), ("weights", weights)) if not there]:
        yield Finding(
            id="model-incomplete",
            severity="warning",
            message=f"{case.recipe.model} has no {' and no '.join(absent)} at its top.",
            fix="set `model` to the folder that holds both; in the hub's cache that is snapshots/COMMIT.",
        )


def whole_files(case: RecipeContext) -> Iterator[Finding]:
    for kind, name in FAULT_IDS.items():
        faults = [fault for fault in case.contents.faults if fault.kind == kind]
        if not faults or (kind != "config" and case.options.text("--load-format") == "dummy"):
            continue
        # `model_files` may leave shards out on purpose.
        chosen = kind == "missing" and bool(case.recipe.model_files)
        more = [fault.message for fault in faults[1 : 1 + LISTED_FAULTS]]
        more += [f"And {left} more."] if (left := len(faults) - 1 - len(more)) else []
        yield Finding(
            id=name,
            severity="error" if _is_surely_read(case, kind) and not chosen else "warning",
            message=f"{case.recipe.model}: {faults[0].message}",
            evidence="\n".join(more),
            fix="widen `model_files`, if the engine needs them." if chosen else faults[0].fix,
        )


def undivided(case: RecipeContext, ranks: int) -> list[str]:
    """What tensor parallelism cannot deal evenly to this many ranks."""
    shape = case.shape
    counts = {"attention heads": shape.heads, "output groups": shape.number("o_groups")}
    if ranks % (shape.kv_heads or 1):  # Fewer KV heads than ranks are copied.
        counts["KV heads"] = shape.kv_heads * (shape.kv_heads != shape.heads)
    return [f"{count} {what}" for what, count in counts.items() if count % ranks]


def _other_counts(case: RecipeContext, counts: list[int]) -> str:
    """A Spark has one GPU, so the ranks cannot change without the nodes."""
    listed = " or ".join(filter(None, [", ".join(map(str, counts[:-1])), *map(str, counts[-1:])]))
    rest = "`required_nodes`" if case.uses_plugin else "`required_nodes` or `pipeline_parallel_size`"
    return f"set `tensor_parallel_size` to {listed}, and {rest} to match."


def heads_against_ranks(case: RecipeContext) -> Iterator[Finding]:
    ranks, options = case.recipe.tensor_ranks, case.options
    if not case.splits_weights or options.has("--enable-dp-attention") or not (uneven := undivided(case, ranks)):
        return
    pads = case.uses_b12x or options.is_on("DSV41_TP_PAD")
    counts = [count for count in range(1, MOST_SPARKS + 1) if not undivided(case, count)]
    yield Finding(
        id="heads-not-divisible",
        severity="warning" if pads else case.if_config_is_sure,
        message=f"The model's {' and '.join(uneven)} do not divide among {ranks} ranks.",
        evidence="This launch works only if its image pads them, as some forks do." if pads else "",
        fix=f"{_other_counts(case, counts)} If the image pads, add --set waive=heads-not-divisible.",
    )


def experts_against_ranks(case: RecipeContext) -> Iterator[Finding]:
    shape, ranks = case.shape, case.expert_ranks
    counts = [shape.experts, shape.number("dspark_n_routed_experts") if case.draft_method else 0]
    if not (uneven := next((count for count in counts if count % ranks), 0)):
        return
    # vLLM deals most models' experts unevenly, and redundant experts or padding may make up the count.
    made_up = case.uses_b12x or any(re.search("redundant|eplb", given.where) for given in case.options.flags)
    strict = (case.engine == "sglang" or case.family.title) and uneven == shape.experts and not made_up
    yield Finding(
        id="experts-not-divisible",
        severity=case.if_config_is_sure if strict else "warning",
        message=f"{uneven} experts do not divide among {ranks} ranks of expert parallelism.",
        fix="turn expert parallelism off, or use a number of ranks that divides them.",
    )


def exl3_misfit(case: RecipeContext, ranks: int, expert_ranks: int = 1) -> tuple[str, int, int] | None:
    """A matrix that would be cut inside a block: its name, the width to cut, and the number of pieces."""
    for group in case.contents.groups:
        if group.name.endswith(".trellis") and len(group.shape) == 3 and is_split(group.name):
            pieces = max(1, ranks // expert_ranks) if ".experts." in group.name else ranks
            width = EXL3_TILE * group.shape[0 if BY_INPUT.search(group.name) else 1]
            # Engines pad the vocabulary, and deal `wo_a`'s slices out whole.
            if width % (pieces * EXL3_BLOCK) and pieces > 1 and not re.search(r"head\.|\.slice\.", group.name):
                return group.name, width, pieces
    return None


def exl3_blocks(case: RecipeContext) -> Iterator[Finding]:
    if not case.splits_weights or not (misfit := exl3_misfit(case, case.recipe.tensor_ranks, case.expert_ranks)):
        return
    name, width, pieces = misfit
    counts = [count for count in range(1, MOST_SPARKS + 1) if not (exl3_misfit(case, count) or undivided(case, count))]
    yield Finding(
        id="exl3-block-split",
        severity="error",
        message=f"An EXL3 matrix can be cut only at multiples of 128, and {width} over {pieces} ranks is"
        f" {width / pieces:g}.",
        evidence=name,
        fix=f"{_other_counts(case, counts)} If the image cuts unevenly, add --set waive=exl3-block-split.",
    )


def context_against_model(case: RecipeContext) -> Iterator[Finding]:
    asked, longest = case.options.count("context"), case.shape.context
    if not 0 < longest < asked or case.options.has("--rope-scaling"):
        return
    forced = case.options.is_on(LONGER_CONTEXT.get(case.engine, ""))
    yield Finding(
        id="context-too-long",
        severity="warning" if forced else case.if_config_is_sure,
        message=f"{case.options.first('context')} is longer than the model's {longest:,} tokens.",
        evidence="The engine is told to allow it, but answers past that length may be nonsense." if forced else "",
        fix=f"make it {longest} or less.",
    )


def parsers_against_family(case: RecipeContext) -> Iterator[Finding]:
    for flag, wanted in case.family.parsers.get(case.engine, {}).items():
        given = case.options.text(flag)
        effect = "tool calls may arrive as text" if "reasoning" not in flag else "its thinking may be in the answer"
        if given not in (wanted, "auto", ""):
            message = f"{flag} {given} is not {case.family.title}'s, so {effect}."
            yield Finding(id="parser-mismatch", severity="warning", message=message, fix=f"use {flag} {wanted}.")
        elif not given and flag.endswith("parser") and not case.options.has("--config"):
            message = f"No {flag} is given, so {effect}."
            yield Finding(id="parser-missing", severity="warning", message=message, fix=f"add {flag} {wanted}.")


def engram_tables(case: RecipeContext) -> Iterator[Finding]:
    stored = any(ENGRAM_TABLE in group.name for group in case.contents.groups)
    named = case.plugin_engram if case.uses_plugin else case.engram_on_disk
    if case.shape.text.get("engram_layer_ids") and case.contents.complete and not (stored or named):
        yield Finding(
            id="engram-missing",
            severity="warning",
            message="This pack leaves Engram's tables out, and the recipe does not say where they are.",
            fix="start from a V4.1 recipe of the catalog, and name this pack with --set pack=.",
        )


def fused_mhc(case: RecipeContext) -> Iterator[Finding]:
    epsilon = case.shape.text.get("rms_norm_eps")
    if not case.options.is_on("VLLM_USE_B12X_MHC") or epsilon in (None, 1e-6, 1e-5):
        return
    dated = re.search(r":[\w.-]*?(20\d{6})", case.recipe.docker_image.partition("@")[0])
    severity: Severity = "info" if dated and dated[1] > LAST_STRICT_MHC_IMAGE and epsilon == 1e-20 else "warning"
    yield Finding(
        id="mhc-epsilon",
        severity=severity,
        message=f"VLLM_USE_B12X_MHC is on, and the model's rms_norm_eps is {epsilon}, not 1e-06.",
        evidence="b12x's fused mHC kernel refused 1e-20 until September 2026.",
        fix="set VLLM_USE_B12X_MHC to 0, unless the image is newer than that.",
    )


def allocator(case: RecipeContext) -> Iterator[Finding]:
    expandable = "expandable_segments:true" in case.options.env.get("PYTORCH_CUDA_ALLOC_CONF", "").lower()
    if expandable and case.engine == "sglang" and case.shape.model_type == "deepseek_v41":
        message = "expandable_segments:True has made DeepSeek-V4.1 on SGLang answer with NaN."
        fix = "set PYTORCH_CUDA_ALLOC_CONF to expandable_segments:False."
        yield Finding(id="expandable-segments", severity="warning", message=message, fix=fix)


RULES: list[Rule] = [
    looks_like_a_model,
    whole_files,
    heads_against_ranks,
    experts_against_ranks,
    exl3_blocks,
    context_against_model,
    parsers_against_family,
    engram_tables,
    fused_mhc,
    allocator,
]
