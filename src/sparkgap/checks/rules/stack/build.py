"""Rules about what the stack was built for: the processor, the GPU and the driver."""

import re
from collections.abc import Iterator

from sparkgap.checks.rules.stack.case import StackContext
from sparkgap.cluster.node import describe
from sparkgap.core.finding import Finding

# The first driver of each CUDA release. An older one cannot take kernels that this toolkit compiles at run time.
FIRST_DRIVER = {(12, 0): 525, (12, 8): 570, (12, 9): 575, (13, 0): 580, (13, 1): 590, (13, 2): 595}
TARGET_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "FLASHINFER_CUDA_ARCH_LIST", "CUTE_DSL_ARCH")
FOR_GB10 = re.compile(r"(sm|compute)_(120f?|121[af]?)")
REBUILD = "use a build that was tested on GB10, or build for 12.1a with CUTE_DSL_ARCH=sm_121a."


def _processor(case: StackContext) -> Iterator[Finding]:
    image, node = case.probe.image, case.probe.node_processor
    if image and {image.processor, node} == {"x86_64", "aarch64"}:
        cause = f"the programs are for {image.processor}, and the head is {node}."
        fix = f"use the image's linux/{'arm64' if node == 'aarch64' else 'amd64'} build."
        yield case.finding("image-not-for-this-processor", "error" if case.on_spark else "warning", cause, fix=fix)


def _compiled_targets(case: StackContext) -> Iterator[Finding]:
    targets = case.engine.gpu_targets if case.engine and case.on_spark else []
    usable = list(filter(FOR_GB10.fullmatch, targets))
    # Beside sm_120a, plain sm_120 holds only the simple kernels: the FP4 and FP8 ones are in the former.
    if targets and (not usable or ("sm_120a" in targets and all(each.endswith("_120") for each in usable))):
        yield case.finding(
            "image-not-for-this-gpu",
            case.severity(certain=not usable and "sm_120a" in targets),
            f"the engine lacks {'some ' if usable else ''}kernels for GB10, which is sm_121 and does not run sm_120a.",
            evidence=f"They were built for {', '.join(targets)}.",
            fix=REBUILD,
        )


def _target_variables(case: StackContext) -> Iterator[Finding]:
    """These decide what is compiled at run time, and tell how an image was built where its libraries cannot."""
    variables = (case.probe.image.variables if case.probe.image else {}) | case.plan.ranks[0].env
    wrong = [
        f"{name}={value}"
        for name in TARGET_VARIABLES
        if re.search(r"12\.?0a", value := variables.get(name, "")) and not re.search(r"12\.?(1|0(?!a))", value)
    ]
    if wrong and case.on_spark:
        cause = "kernels are compiled for sm_120a, which GB10 does not run."
        fix = "set those variables to 12.1a (CUTE_DSL_ARCH: sm_121a) under [env]; prebuilt kernels need another image."
        yield case.finding("compiles-for-another-gpu", "warning", cause, evidence=", ".join(wrong), fix=fix)


def _driver(case: StackContext) -> Iterator[Finding]:
    of_image = case.probe.image.variables.get("CUDA_VERSION") if case.probe.image else ""
    if not (cuda := re.match(r"(\d+)\.(\d+)", of_image or case.stack.torch_cuda)):
        return
    needed = max((first for each, first in FIRST_DRIVER.items() if each <= (int(cuda[1]), int(cuda[2]))), default=0)
    for rank, driver in zip(case.plan.ranks, case.drivers, strict=False):
        if (major := driver.partition(".")[0]).isdecimal() and int(major) < needed:
            yield case.finding(
                "image-needs-newer-driver",
                "warning",
                f"CUDA is {cuda[0]}, which wants driver {needed} or later; the {describe(rank.rank, rank.host)} "
                f"has {driver}.",
                fix="if the first request fails, use a build for the CUDA version that `nvidia-smi` shows there.",
            )


def _entry_point(case: StackContext) -> Iterator[Finding]:
    if case.probe.image and not case.stack.has_program:
        program = case.plan.ranks[0].argv[0]
        # A folder that the launch prepares is mounted for the engine, and not for the probe.
        prepared = program.startswith((case.survey.nodes[0].facts.cache_folder, case.survey.nodes[0].facts.hub_cache))
        mounted = prepared or program.startswith(("/root/.cache/", case.plan.ranks[0].model_folder or "\0"))
        if not mounted:
            cause = f"there is no program {program}."
            fix = "set `entrypoint` to the engine's command in this image, or give it a PATH under [env]."
            yield case.finding("entry-point-missing", "warning" if case.is_altered else "error", cause, fix=fix)


RULES = [_processor, _compiled_targets, _target_variables, _driver, _entry_point]
