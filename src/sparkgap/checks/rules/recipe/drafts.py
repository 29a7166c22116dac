"""Rules on speculative decoding and CUDA graphs."""

import math
from collections.abc import Iterator

from sparkgap.checkpoint.shape import positive
from sparkgap.checkpoint.split import part_of
from sparkgap.checks.context import RecipeContext
from sparkgap.checks.rules.recipe.common import recipe_rule
from sparkgap.core.finding import Finding
from sparkgap.engines.options import Options
from sparkgap.engines.sglang import Sglang
from sparkgap.engines.vllm import Vllm

MOST_SAFE_ROWS = 64


@recipe_rule("drafter-missing")
def drafter_is_there(ctx: RecipeContext) -> Iterator[Finding]:
    if not (ctx.engine.splits_weights and ctx.draft_method and ctx.contents.complete and ctx.shape.layers):
        return
    if ctx.options.text("--load-format") == "dummy":
        return
    if not any(part_of(group.name, ctx.shape) == "drafter" for group in ctx.contents.groups):
        yield Finding(
            id="drafter-missing",
            # Other families may keep their draft layers under names that sparkgap does not know.
            severity="error" if ctx.family.title else "warning",
            message=f"The recipe drafts with {ctx.draft_method}, but the checkpoint has no draft layers.",
            fix="turn drafting off, or use a checkpoint that kept its `mtp.*` tensors.",
        )


@recipe_rule("drafter-types")
def drafter_types(ctx: RecipeContext) -> Iterator[Finding]:
    """A script that rewrites a pack can widen small tensors, which an engine then reads as they were."""
    types = {group.name: group.dtype for group in ctx.contents.groups}
    own, drafter = (types.get(f"{part}.ffn.gate.bias") for part in ("layers.3", "mtp.0"))
    if ctx.draft_method and (own, drafter) == ("F16", "F32"):
        yield Finding(
            id="drafter-types",
            severity="warning",
            message="The drafter's router bias is F32 and the model's is F16, so few drafts may be accepted.",
            evidence="mtp.0.ffn.gate.bias",
            fix="use the original pack, and bring your changes with the `overlay` setting.",
        )


@recipe_rule("draft-length")
def draft_length(ctx: RecipeContext) -> Iterator[Finding]:
    shape, drafts = ctx.shape, ctx.options.count("drafts")
    if ctx.draft_method != "dspark" or not (drafts and shape.draft_block):
        return
    # Vision-Exp declares a block of 5, but its three draft layers are seldom right past the third token.
    by_layers = shape.model_type == "deepseek_v4" and shape.sees_images and shape.draft_layers > 1
    best = shape.draft_layers if by_layers else shape.draft_block
    if drafts == best:
        return
    if drafts < best:
        why = "Some builds refuse a draft shorter than the block, or answer wrongly with one."
    elif by_layers and drafts % best:
        why = f"Later tokens are seldom accepted, and some builds refuse a length that is no multiple of {best}."
    else:
        why = "Later tokens are seldom accepted, and each costs a row in every step."
    yield Finding(
        id="draft-length",
        severity="warning",
        message=f"A draft length of {drafts} does not suit this checkpoint, which drafts {best} tokens well. {why}",
        evidence=f"num_nextn_predict_layers {shape.draft_layers}, dspark_block_size {shape.draft_block}",
        fix=f"draft {best} tokens, or compare the two with `sparkgap tune`.",
    )


def vllm_graph_sizes(options: Options) -> list[int]:
    """In rows; empty if they are left to vLLM, which goes by the streams."""
    if isinstance(listed := options.table("--compilation-config").get("cudagraph_capture_sizes"), list):
        return [size for size in map(positive, listed) if size]
    most = options.count("graph_rows")
    every_small_one = range(1, min(most, 32) + 1) if options.text("--performance-mode") == "interactivity" else []
    return [*every_small_one, *Vllm().graph_sizes(most)]


def streams_with_a_graph(sizes: list[int], drafts: int) -> int:
    """vLLM rounds each size up to whole streams, and drops those that then pass the largest."""
    most = max(sizes) // (drafts + 1)
    return max((streams for size in sizes if (streams := math.ceil(size / (drafts + 1))) <= most), default=0)


def _graphs_are_off(ctx: RecipeContext) -> bool:
    return ctx.options.has("--enforce-eager", "--disable-cuda-graph")


def _graphs_too_small(cause: str, fix: str) -> Finding:
    message = f"{cause} A larger batch runs much slower."
    return Finding(id="graphs-too-small", severity="warning", message=message, fix=fix)


@recipe_rule("graphs-too-small", engines=[Vllm])
def graphs_cover_rows(ctx: RecipeContext) -> Iterator[Finding]:
    sizes, streams, drafts = vllm_graph_sizes(ctx.options), ctx.streams, ctx.drafts
    if sizes and (covered := streams_with_a_graph(sizes, drafts)) < streams and not _graphs_are_off(ctx):
        largest, rows = covered * (drafts + 1), streams * (drafts + 1)
        cause = f"CUDA graphs end at {largest} rows, and {streams} streams x ({drafts} drafts + 1) make {rows}."
        fix = f"end `cudagraph_capture_sizes` in --compilation-config at {rows}, or serve fewer streams."
        if most := ctx.options.first("graph_rows"):
            fix += f" Make {most.name} the same; by itself, vLLM rounds it down."
        yield _graphs_too_small(cause, fix)


@recipe_rule("graphs-too-small", engines=[Sglang])
def graphs_cover_streams(ctx: RecipeContext) -> Iterator[Finding]:
    if 0 < (largest := ctx.options.count("graph_streams")) < ctx.streams and not _graphs_are_off(ctx):
        cause = f"CUDA graphs end at {largest} streams, and {ctx.streams} may run."
        yield _graphs_too_small(cause, f"raise it to {ctx.streams}, or serve fewer streams.")


@recipe_rule("verify-batch-hang", "adaptive-verification", engines=[Vllm])
def verify_batch(ctx: RecipeContext) -> Iterator[Finding]:
    if not (ctx.on_sparks and ctx.family.title and ctx.drafts):
        return
    if (rows := ctx.streams * (ctx.drafts + 1)) > MOST_SAFE_ROWS:
        yield Finding(
            id="verify-batch-hang",
            severity="warning",
            message=f"{ctx.streams} streams x ({ctx.drafts} drafts + 1) make {rows} rows. Past {MOST_SAFE_ROWS},"
            " an attention kernel for GB10 has been seen to hang.",
            fix=f"serve {max(1, MOST_SAFE_ROWS // (ctx.drafts + 1))} streams or fewer, or draft fewer tokens.",
        )
    if ctx.options.table("--speculative-config").get("enable_adaptive_verification") is True:
        yield Finding(
            id="adaptive-verification",
            severity="warning",
            message="Adaptive verification pads batches, and some builds' DeepSeek indexer refuses it.",
            fix="remove enable_adaptive_verification, unless it is known to work in this image.",
        )
