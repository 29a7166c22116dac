"""Rules about whether the engine is new enough for the checkpoint."""

from collections.abc import Iterator

from sparkgap.checks.rules.stack.context import StackContext, stack_rule
from sparkgap.core.finding import Finding
from sparkgap.engines.vllm import Vllm

NEWER = "use a newer image, and pin it together with `model_revision`."
# Flags with which the engine loads other code, or other tensors, than the checkpoint names.
DETOURS = (
    "--hf-overrides",
    "--json-model-override-args",
    "--model-impl",
    "--hf-config-path",
    "--model-class-overrides",
)
# Engines rename or skip these in code that many models share.
USUAL_PARTS = {"model", "transformer", "lm_head", "mtp"}


def _is_plain_deepseek(ctx: StackContext) -> bool:
    """For this family, vLLM has no fallback and refuses a tensor that it has no place for."""
    detour = any(each.name.startswith(DETOURS) for each in ctx.options.flags)
    plain = not detour and ctx.options.text("--load-format") != "dummy"
    return plain and ctx.engine.refuses_unknown_tensors and ctx.architecture.startswith("DeepseekV4")


@stack_rule("model-unknown-to-engine")
def _architecture(ctx: StackContext) -> Iterator[Finding]:
    if ctx.code and ctx.code.is_whole and ctx.code.model and not ctx.code.model.known:
        cause = f"{ctx.named(ctx.package)} has no code of its own for {ctx.architecture}."
        yield ctx.finding("model-unknown-to-engine", ctx.severity(_is_plain_deepseek(ctx)), cause, fix=NEWER)


@stack_rule("engine-older-than-model")
def _parts(ctx: StackContext) -> Iterator[Finding]:
    code = ctx.code.model if ctx.code else None
    if absent := [part for part in (code.absent_parts if code else []) if part not in USUAL_PARTS]:
        yield ctx.finding(
            "engine-older-than-model",
            ctx.severity(_is_plain_deepseek(ctx) and "aligner" in absent),
            f"{ctx.architecture} has no module for these parts of the checkpoint: {', '.join(absent)}.",
            fix=NEWER,
        )


def _drafts(ctx: StackContext) -> int:
    """The length of a DSpark draft from the checkpoint's own layers, or 0."""
    spec = ctx.options.table("--speculative-config")
    return ctx.options.count("drafts") if spec.get("method") in ("dspark", "sparkgap") and not spec.get("model") else 0


def _number(ctx: StackContext, key: str) -> int:
    return value if isinstance(value := ctx.config.get(key), int) and value > 0 else 0


@stack_rule("engine-cannot-draft")
def _drafting_with_images(ctx: StackContext) -> Iterator[Finding]:
    lacks = ctx.code and ctx.code.model and ctx.code.model.wrapper_lacks_drafting
    if lacks and _drafts(ctx) and _number(ctx, "vision_n_layers"):
        cause = "the vision model lacks the EAGLE3 interface, through which DSpark reads its hidden states."
        fix = "use a newer image, or remove --speculative-config."
        yield ctx.finding("engine-cannot-draft", ctx.severity(_is_plain_deepseek(ctx)), cause, fix=fix)


@stack_rule("draft-length-refused")
def _draft_length(ctx: StackContext) -> Iterator[Finding]:
    """Only warnings, since forks lift these rules in ways that a scan does not see."""
    rules, drafts = ctx.code.draft_rules if ctx.code else [], _drafts(ctx)
    layers, block = _number(ctx, "num_nextn_predict_layers"), _number(ctx, "dspark_block_size")
    wants = []
    if "multiple" in rules and 0 < layers < drafts and drafts % layers:
        wants.append(f"a multiple of the checkpoint's {layers} draft layers")
    if "whole-block" in rules and 0 < drafts < block:
        wants.append(f"at least the checkpoint's dspark_block_size, {block}")
    for wanted in wants:
        cause = f"the engine has a rule that refuses a draft length of {drafts}."
        yield ctx.finding("draft-length-refused", "warning", cause, fix=f"make it {wanted}, or use a newer image.")


@stack_rule("flashinfer-too-old", engines=[Vllm])
def _image_attention(ctx: StackContext) -> Iterator[Finding]:
    widens_window = ctx.config.get("model_type") == "deepseek_v4" and _number(ctx, "vision_n_layers")
    if widens_window and ctx.on_spark and () < ctx.release("flashinfer") < (0, 7):
        yield ctx.finding(
            "flashinfer-too-old",
            "warning",
            f"{ctx.named('flashinfer')} has no prefill kernel for the wider attention window that images need.",
            fix="use FlashInfer 0.7.0 or later, or a build of the engine that works around it.",
        )
