"""Rules about whether the engine is new enough for the checkpoint."""

from collections.abc import Iterator

from sparkgap.checks.rules.stack.case import StackContext
from sparkgap.core.finding import Finding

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


def _is_plain_deepseek(case: StackContext) -> bool:
    """For this family, vLLM has no fallback and refuses a tensor that it has no place for."""
    detour = any(each.where.startswith(DETOURS) for each in case.options.flags)
    plain = not detour and case.options.text("--load-format") != "dummy"
    return plain and case.plan.recipe.engine == "vllm" and case.architecture.startswith("DeepseekV4")


def _architecture(case: StackContext) -> Iterator[Finding]:
    if case.engine and case.engine.is_whole and case.engine.model and not case.engine.model.known:
        cause = f"{case.named(case.plan.recipe.engine)} has no code of its own for {case.architecture}."
        yield case.finding("model-unknown-to-engine", case.severity(_is_plain_deepseek(case)), cause, fix=NEWER)


def _parts(case: StackContext) -> Iterator[Finding]:
    code = case.engine.model if case.engine else None
    if absent := [part for part in (code.absent_parts if code else []) if part not in USUAL_PARTS]:
        yield case.finding(
            "engine-older-than-model",
            case.severity(_is_plain_deepseek(case) and "aligner" in absent),
            f"{case.architecture} has no module for these parts of the checkpoint: {', '.join(absent)}.",
            fix=NEWER,
        )


def _drafts(case: StackContext) -> int:
    """The length of a DSpark draft from the checkpoint's own layers, or 0."""
    spec = case.options.table("--speculative-config")
    return case.options.count("drafts") if spec.get("method") == "dspark" and not spec.get("model") else 0


def _number(case: StackContext, key: str) -> int:
    return value if isinstance(value := case.config.get(key), int) and value > 0 else 0


def _drafting_with_images(case: StackContext) -> Iterator[Finding]:
    lacks = case.engine and case.engine.model and case.engine.model.wrapper_lacks_drafting
    if lacks and _drafts(case) and _number(case, "vision_n_layers"):
        cause = "the vision model lacks the EAGLE3 interface, through which DSpark reads its hidden states."
        fix = "use a newer image, or remove --speculative-config."
        yield case.finding("engine-cannot-draft", case.severity(_is_plain_deepseek(case)), cause, fix=fix)


def _draft_length(case: StackContext) -> Iterator[Finding]:
    """Only warnings, since forks lift these rules in ways that a scan does not see."""
    rules, drafts = case.engine.draft_rules if case.engine else [], _drafts(case)
    layers, block = _number(case, "num_nextn_predict_layers"), _number(case, "dspark_block_size")
    wants = []
    if "multiple" in rules and 0 < layers < drafts and drafts % layers:
        wants.append(f"a multiple of the checkpoint's {layers} draft layers")
    if "whole-block" in rules and 0 < drafts < block:
        wants.append(f"at least the checkpoint's dspark_block_size, {block}")
    for wanted in wants:
        cause = f"the engine has a rule that refuses a draft length of {drafts}."
        yield case.finding("draft-length-refused", "warning", cause, fix=f"make it {wanted}, or use a newer image.")


def _image_attention(case: StackContext) -> Iterator[Finding]:
    widens_window = case.config.get("model_type") == "deepseek_v4" and _number(case, "vision_n_layers")
    if (
        widens_window
        and case.on_spark
        and case.plan.recipe.engine == "vllm"
        and () < case.release("flashinfer") < (0, 7)
    ):
        yield case.finding(
            "flashinfer-too-old",
            "warning",
            f"{case.named('flashinfer')} has no prefill kernel for the wider attention window that images need.",
            fix="use FlashInfer 0.7.0 or later, or a build of the engine that works around it.",
        )


RULES = [_architecture, _parts, _drafting_with_images, _draft_length, _image_attention]
