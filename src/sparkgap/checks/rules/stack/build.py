"""Rules about what the stack was built for: the processor, the GPU and the driver."""

import re
from collections.abc import Iterator

from sparkgap.checks.rules.stack.context import StackContext, stack_rule
from sparkgap.cluster.node import describe
from sparkgap.core.finding import Finding
from sparkgap.engines.vllm import Vllm

# The first driver of each CUDA release. An older one cannot take kernels that this toolkit compiles at run time.
FIRST_DRIVER = {(12, 0): 525, (12, 8): 570, (12, 9): 575, (13, 0): 580, (13, 1): 590, (13, 2): 595}
TARGET_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "FLASHINFER_CUDA_ARCH_LIST", "CUTE_DSL_ARCH")
FOR_GB10 = re.compile(r"(sm|compute)_(120f?|121[af]?)")
REBUILD = "use a build that was tested on GB10, or build for 12.1a with CUTE_DSL_ARCH=sm_121a."


@stack_rule("image-not-for-this-processor")
def _processor(ctx: StackContext) -> Iterator[Finding]:
    image, node = ctx.probe.image, ctx.probe.node_processor
    if image and {image.processor, node} == {"x86_64", "aarch64"}:
        cause = f"the programs are for {image.processor}, and the head is {node}."
        fix = f"use the image's linux/{'arm64' if node == 'aarch64' else 'amd64'} build."
        yield ctx.finding("image-not-for-this-processor", "error" if ctx.on_spark else "warning", cause, fix=fix)


@stack_rule("image-not-for-this-gpu")
def _compiled_targets(ctx: StackContext) -> Iterator[Finding]:
    targets = ctx.code.gpu_targets if ctx.code and ctx.on_spark else []
    usable = list(filter(FOR_GB10.fullmatch, targets))
    # Beside sm_120a, plain sm_120 holds only the simple kernels: the FP4 and FP8 ones are in the former.
    if targets and (not usable or ("sm_120a" in targets and all(each.endswith("_120") for each in usable))):
        yield ctx.finding(
            "image-not-for-this-gpu",
            ctx.severity(certain=not usable and "sm_120a" in targets),
            f"the engine lacks {'some ' if usable else ''}kernels for GB10, which is sm_121 and does not run sm_120a.",
            evidence=f"They were built for {', '.join(targets)}.",
            fix=REBUILD,
        )


@stack_rule("compiles-for-another-gpu")
def _target_variables(ctx: StackContext) -> Iterator[Finding]:
    """These decide what is compiled at run time, and tell how an image was built where its libraries cannot."""
    variables = (ctx.probe.image.variables if ctx.probe.image else {}) | ctx.plan.ranks[0].env
    wrong = [
        f"{name}={value}"
        for name in TARGET_VARIABLES
        if re.search(r"12\.?0a", value := variables.get(name, "")) and not re.search(r"12\.?(1|0(?!a))", value)
    ]
    if wrong and ctx.on_spark:
        cause = "kernels are compiled for sm_120a, which GB10 does not run."
        fix = "set those variables to 12.1a (CUTE_DSL_ARCH: sm_121a) under [env]; prebuilt kernels need another image."
        yield ctx.finding("compiles-for-another-gpu", "warning", cause, evidence=", ".join(wrong), fix=fix)


@stack_rule("image-needs-newer-driver")
def _driver(ctx: StackContext) -> Iterator[Finding]:
    of_image = ctx.probe.image.variables.get("CUDA_VERSION") if ctx.probe.image else ""
    if not (cuda := re.match(r"(\d+)\.(\d+)", of_image or ctx.stack.torch_cuda)):
        return
    needed = max((first for each, first in FIRST_DRIVER.items() if each <= (int(cuda[1]), int(cuda[2]))), default=0)
    for rank, driver in zip(ctx.plan.ranks, ctx.drivers, strict=False):
        if (major := driver.partition(".")[0]).isdecimal() and int(major) < needed:
            yield ctx.finding(
                "image-needs-newer-driver",
                "warning",
                f"CUDA is {cuda[0]}, which wants driver {needed} or later; the {describe(rank.rank, rank.host)} "
                f"has {driver}.",
                fix="if the first request fails, use a build for the CUDA version that `nvidia-smi` shows there.",
            )


@stack_rule("entry-point-missing")
def _entry_point(ctx: StackContext) -> Iterator[Finding]:
    if ctx.probe.image and not ctx.stack.has_program:
        program = ctx.plan.ranks[0].argv[0]
        # A folder that the launch prepares is mounted for the engine, and not for the probe.
        prepared = program.startswith((ctx.survey.nodes[0].facts.cache_folder, ctx.survey.nodes[0].facts.hub_cache))
        mounted = prepared or program.startswith(("/root/.cache/", ctx.plan.ranks[0].model_folder or "\0"))
        if not mounted:
            cause = f"there is no program {program}."
            fix = "set `entrypoint` to the engine's command in this image, or give it a PATH under [env]."
            yield ctx.finding("entry-point-missing", "warning" if ctx.is_altered else "error", cause, fix=fix)


@stack_rule("kernel-compiler-missing", engines=[Vllm])
def _compilers(ctx: StackContext) -> Iterator[Finding]:
    """On GB10, vLLM compiles V4.1's indexer and attention while it starts, and has no other kernels for them."""
    found = ctx.stack.compilers
    if found is None or not (ctx.on_spark and ctx.code and ctx.config.get("model_type") == "deepseek_v41"):
        return
    if "nvcc" not in found:
        cause = "there is no nvcc, with which DeepGEMM compiles the model's indexer."
    elif "ninja" not in found and "flashinfer_cubin" not in ctx.stack.versions:
        cause = "there is neither ninja nor the package flashinfer-cubin, so vLLM turns FlashInfer's attention off."
    else:
        return
    # A fork may have other kernels, and the probe does not see a toolkit that the recipe points to.
    certain = bool(ctx.probe.image) and ctx.plan.recipe.plugin and "CUDA_HOME" not in ctx.plan.ranks[0].env
    fix = "use an image with the CUDA toolkit and ninja, as vLLM's own images have."
    yield ctx.finding("kernel-compiler-missing", ctx.severity(certain), cause, fix=fix)
