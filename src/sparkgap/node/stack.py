"""The stack probe: looks into the engine's image or environment once, and remembers what it saw."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
from typing import Any

from sparkgap.node import containers, inside
from sparkgap.node.disk import own_folder, read_json, write_whole

FORMAT = 1
TIMEOUT_S = 240
SEALED = ["--network", "none", "--env", "NVIDIA_VISIBLE_DEVICES=void"]
BUILD_VARIABLES = ("CUDA_VERSION", "TORCH_CUDA_ARCH_LIST", "FLASHINFER_CUDA_ARCH_LIST", "CUTE_DSL_ARCH")
PROCESSORS = {"amd64": "x86_64", "arm64": "aarch64"}


def probe(runtime: str, image: str, question: dict[str, Any], scanner: str, use: str) -> dict[str, Any]:
    """`question` goes to `stack_scan.answer`, and `scanner` names that code. `use`: `cache`, `either` or `fresh`."""
    found: dict[str, Any] = {"node_processor": os.uname().machine}
    if image:
        answered, text = containers.ask(runtime, "image", "inspect", image)
        if not answered:
            return found | {"why_not": text[:400]}
        subject, found["image"] = _described(json.loads(text)[0])
        if found["image"]["processor"] in set(PROCESSORS.values()) - {found["node_processor"]}:
            return found | {"why_not": "it cannot run here"}
    else:
        subject = shutil.which(question["program"], path=question["env"].get("PATH")) or ""
    key = hashlib.sha256(json.dumps([subject, question, scanner], sort_keys=True).encode()).hexdigest()[:16]
    path = own_folder("cache") / "probes" / f"{key}.json"
    kept = read_json(path)
    if use != "fresh" and kept.get("format") == FORMAT and kept["stamps"] == _stamps(list(kept["stamps"])):
        return found | {"stack": kept["stack"], "remembered": True}
    if use == "cache":
        return found | {"why_not": "a dry run does not start the probe; `sparkgap check` does"}
    try:
        stack = _scan(runtime, image, question)
    except (inside.NoAnswer, OSError, subprocess.SubprocessError) as error:
        return found | {"why_not": f"the probe did not run: {error}"}
    # An image never changes. Installing into an environment changes the time of its folder.
    stamps = {} if image else _stamps(stack["folders"])
    with contextlib.suppress(OSError):
        write_whole(path, json.dumps({"format": FORMAT, "stamps": stamps, "stack": stack}))
    return found | {"stack": stack}


def _described(image: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    variables = dict(each.partition("=")[::2] for each in (image.get("Config") or {}).get("Env") or [])
    architecture = image.get("Architecture", "")
    return image["Id"], {
        "processor": PROCESSORS.get(architecture, architecture),
        "variables": {name: variables[name] for name in BUILD_VARIABLES if name in variables},
    }


def _stamps(folders: list[str]) -> dict[str, int]:
    return {folder: os.stat(folder).st_mtime_ns if os.path.exists(folder) else 0 for folder in folders}


def _scan(runtime: str, image: str, question: dict[str, Any]) -> Any:
    if image:
        return inside.in_image(runtime, image, SEALED, "stack_scan:answer", TIMEOUT_S, **question)
    from sparkgap.node import stack_scan  # Most connections never need it, and each compiles what it imports.

    return stack_scan.answer(**question)
