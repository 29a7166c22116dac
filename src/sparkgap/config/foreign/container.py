"""The image that a recipe means, and the container options that sparkgap grants it."""

import re
from typing import Any

from sparkgap.config.foreign.document import Document
from sparkgap.config.foreign.unsupported import UnsupportedFeatures

DEFAULT_IMAGES = {
    "vllm": "ghcr.io/spark-arena/dgx-vllm-eugr-nightly-tf5:latest",
    "sglang": "scitrera/dgx-spark-sglang:latest",
}
# eugr's launcher pulls a published image and gives it one of these names.
LOCAL_TAGS = re.compile(r"vllm-node(-tf5|-b12x)?(:latest)?")
B12X_BUILDS = ("--exp-b12x", "--experimental-b12x")
UNCONFINED = "seccomp=unconfined"
ULIMIT = r"[a-z]+=-?\d+(:-?\d+)?"
# Options that are what sparkgap does anyway, or that make no difference under its supervisor.
AS_IT_IS: dict[str, tuple[Any, ...]] = {
    "user": ("root", "0", 0, "0:0"),
    "gpus": ("all",),
    "network": ("host",),
    "entrypoint": ("",),
    "privileged": (False,),
    "auto_remove": (True, False),
    "cap_add": ([], ["IPC_LOCK"]),
    "devices": ([], ["/dev/infiniband"]),
}


def image(document: Document, engine: str, unsupported: UnsupportedFeatures) -> str:
    name = document.container or DEFAULT_IMAGES[engine]
    if builds := [str(word)[:80] for word in document.build_args[:20] if word not in ("--tf5", *B12X_BUILDS)]:
        message = f"the image {name} is built from source ({' '.join(builds)}), which sparkgap does not do."
        fix = "build it on the head with eugr's build-and-copy.sh, then add --set waive=source-build."
        unsupported.add("source-build", "error", ["build_args"], message, fix)
    elif LOCAL_TAGS.fullmatch(name):
        b12x = "b12x" in name or any(word in B12X_BUILDS for word in document.build_args)
        published = f"eugr/spark-vllm{'-b12x' * b12x}:latest"
        message = f"the local name {name} stands for {published}, which is rebuilt every night."
        unsupported.add("moving-image", "info", ["container"], message, "to pin one, or use yours: --set image=NAME.")
        return published
    return name


def options(document: Document, load_format: str, unsupported: UnsupportedFeatures) -> dict[str, Any]:
    """The recipe's keys for them. Privileges, devices and mounts would give another's file the run of the host."""
    config = document.executor_config
    limits = [limit for limit in config.ulimit if re.fullmatch(ULIMIT, str(limit), re.ASCII)]
    granted = [word for limit in limits for word in ("--ulimit", limit)]
    # The b12x loader reads through io_uring, which the default profile blocks.
    if load_format == "b12x" or UNCONFINED in config.security_opt:
        granted += ["--security-opt", UNCONFINED]
    refused = [key for key, value in (config.model_extra or {}).items() if value not in AS_IT_IS.get(key, ())]
    refused += ["ulimit"] * (limits != config.ulimit)
    refused += ["security_opt"] * any(option != UNCONFINED for option in config.security_opt)
    for key in refused:
        fix = "if the server needs it, write the recipe in TOML with `container_options`."
        unsupported.add("container-option", "warning", ["executor_config", key], f"`{key[:80]}` is not granted.", fix)
    return {"container_options": granted, "shm_size": "" if config.ipc == "host" else config.shm_size}
