"""Applies mods in a container on this machine, and keeps the result as an image."""

import os
import subprocess
from dataclasses import dataclass

from sparkgap.node import containers, images, programs
from sparkgap.node.calls import CallError, call, progress
from sparkgap.node.env_file import env_options

PROXIES = [name for each in ("http_proxy", "https_proxy", "no_proxy") for name in (each, each.upper())]


@dataclass(frozen=True)
class ModStep:
    name: str
    archive: str  # a tar file to unpack at the container's root, if any
    command: str
    env: dict[str, str]
    timeout_s: float


@call(timeout_s=None)
def apply(runtime: str, base: str, options: list[str], steps: list[ModStep], image: str, label: str) -> None:
    """Makes `image` from `base`, with the fingerprint of that as its `label`. If a step fails there is no image.

    A build would not do: it has no GPU, and some mods test their kernels.
    """
    name = f"sparkgap-mods-{image.rpartition(':')[2]}"
    if programs.run(runtime, "container", "inspect", name)[0]:  # left over from a power cut
        containers.remove(runtime, name)
    fingerprint = images.get(runtime, base).fingerprint
    # The image would keep the container's variables, so each step gets its own, and a proxy's password stays here.
    options = [*options, *["--http-proxy=false"] * (runtime == "podman"), "--pull", "never", "--network", "host"]
    try:
        _must(runtime, "run", "--detach", "--name", name, *options, "--entrypoint", "sleep", base, "infinity")
        for step in steps:
            progress(step.name)
            _run_step(runtime, name, step)
        programs.run(runtime, "kill", name)  # with whatever a mod has left running
        _must(runtime, "commit", "--change", f"LABEL {label}={fingerprint}", name, image)
    finally:
        containers.remove(runtime, name)


def _run_step(runtime: str, container: str, step: ModStep) -> None:
    if step.archive:
        with open(step.archive, "rb") as archive:
            done = subprocess.run([runtime, "cp", "-", f"{container}:/"], stdin=archive, capture_output=True)
        if done.returncode:
            raise CallError(
                f"could not copy {step.name} into its container.", detail=done.stderr.decode(errors="replace")
            )
    if step.command:
        fix = "a mod is written for one build of the engine: update it, or pin that build with the `image` setting."
        with env_options(step.env) as variables:
            variables += [f"--env={name}" for name in PROXIES if name in os.environ and name not in step.env]
            command = [runtime, "exec", "--user", "0", *variables, container, "bash", "-c", step.command]
            programs.follow(command, CallError(f"a mod failed: {step.name}.", fix=fix), step.timeout_s)


def _must(runtime: str, verb: str, *arguments: str) -> None:
    done, message = programs.run(runtime, verb, *arguments, timeout_s=3600)
    if not done:
        raise CallError(f"`{runtime} {verb}` failed for the mods.", detail=message, fix="mend that, and try again.")
