"""The stack probe: looks into the engine's image or environment once, and remembers what it saw."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sparkgap.node import images, inside, python_path
from sparkgap.node.calls import CallError, call
from sparkgap.node.disk import own_folder, read_json, write_whole

TIMEOUT_S = 240
SEALED = ["--network", "none", "--env", "NVIDIA_VISIBLE_DEVICES=void"]
BUILD_VARIABLES = ("CUDA_VERSION", "TORCH_CUDA_ARCH_LIST", "FLASHINFER_CUDA_ARCH_LIST", "CUTE_DSL_ARCH")
CacheUse = Literal["cache", "either", "fresh"]
PROCESSORS = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class ImageBuild:
    processor: str
    variables: dict[str, str]


@dataclass(frozen=True)
class Probe:
    node_processor: str = ""
    image: ImageBuild | None = None
    stack: dict[str, Any] = field(default_factory=dict)  # as `stack_scan.answer` gives it
    remembered: bool = False
    why_not: str = ""


@call(timeout_s=TIMEOUT_S + 120)
def probe(runtime: str, image: str, question: dict[str, Any], scanner: str, use: CacheUse) -> Probe:
    """`question` goes to `stack_scan.answer`. `scanner`, a digest of this code, keeps releases apart in the cache."""
    found = Probe(node_processor=os.uname().machine)
    if image:
        try:
            about = images.inspect(runtime, image)
        except CallError as error:
            return replace(found, why_not=error.detail[:400])
        subject, variables = about["Id"], images.variables(about)
        found = replace(found, image=(build := _build_of(about)))
        if build.processor in set(PROCESSORS.values()) - {found.node_processor}:
            return replace(found, why_not="it cannot run here")
    else:
        subject = shutil.which(question["program"], path=question["env"].get("PATH")) or ""
        variables = dict(os.environ)
    question = question | {"env": python_path.inheriting(question["env"], variables)}
    key = hashlib.sha256(json.dumps([subject, question, scanner], sort_keys=True).encode()).hexdigest()[:16]
    path = own_folder("cache") / "probes" / f"{key}.json"
    kept = read_json(path)
    if use != "fresh" and "stamps" in kept and kept["stamps"] == _stamps(list(kept["stamps"])):
        return replace(found, stack=kept["stack"], remembered=True)
    if use == "cache":
        return replace(found, why_not="a dry run does not start the probe; `sparkgap check` does")
    try:
        if image:
            stack = inside.in_image(runtime, image, SEALED, "stack_scan:answer", TIMEOUT_S, **question)
        else:
            stack = scan_here(question)
    except (inside.NoAnswer, OSError, subprocess.SubprocessError) as error:
        return replace(found, why_not=f"the probe did not run: {error}")
    # An image never changes. Installing into an environment changes the time of its folder.
    stamps = {} if image else _stamps(stack["folders"])
    with contextlib.suppress(OSError):
        write_whole(path, json.dumps({"stamps": stamps, "stack": stack}))
    return replace(found, stack=stack)


def _build_of(image: dict[str, Any]) -> ImageBuild:
    variables, architecture = images.variables(image), image.get("Architecture", "")
    of_build = {name: variables[name] for name in BUILD_VARIABLES if name in variables}
    return ImageBuild(PROCESSORS.get(architecture, architecture), of_build)


def _stamps(folders: list[str]) -> dict[str, int]:
    return {folder: os.stat(folder).st_mtime_ns if os.path.exists(folder) else 0 for folder in folders}


def scan_here(question: dict[str, Any]) -> dict[str, Any]:
    from sparkgap.node import stack_scan  # Most connections never need it, and each compiles what it imports.

    return stack_scan.answer(**question)
