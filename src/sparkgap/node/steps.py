"""Runs a recipe's step: commands in a container that has no network, and can write only the step's own folder."""

import fnmatch
import os
from dataclasses import dataclass, replace
from pathlib import Path

from sparkgap.node import containers, derived, files, programs, python_path
from sparkgap.node.calls import CallError, call
from sparkgap.node.env_file import env_options


@dataclass(frozen=True)
class StepSpec:
    """A step with its placeholders filled in for one node."""

    folder: str
    title: str
    start_from: list[tuple[str, list[str]]]  # folders, each with the names to take; an empty list means all
    run: list[list[str]]
    env: dict[str, str]
    makes: list[str]
    reads: list[str]
    runtime: str
    image: str
    mounts: list[str]


@call(timeout_s=None)
def run(step: StepSpec, fingerprint: str) -> None:
    """Makes the step's folder, and records the image's `fingerprint` with it."""
    step = replace(step, env=python_path.resolved(step.env, step.runtime, step.image))
    with derived.making(step.folder, fingerprint) as partial:
        for source, names in step.start_from:
            every = (str(path.relative_to(source)) for path in Path(source).rglob("*") if path.is_file())
            derived.link_or_copy(source, names or list(every), partial)
        try:
            for argv in step.run:
                (_in_container if step.image else _on_host)(step, argv, partial)
        finally:
            files.evict(step.reads)
        made = [str(path.relative_to(partial)) for path in partial.rglob("*")]
        if absent := [pattern for pattern in step.makes if not fnmatch.filter(made, pattern)]:
            raise CallError(
                f"the step `{step.title}` ended without making {', '.join(absent)}.",
                fix="its image may not be the one that the recipe was written for; see the `image` setting.",
            )


def _failure(step: StepSpec, argv: list[str]) -> CallError:
    return CallError(f"the step `{step.title}` failed in {argv[0]}.", fix="mend what it reports, and try again.")


def _on_host(step: StepSpec, argv: list[str], partial: Path) -> None:
    """Only for a step of sparkgap's own, where the engine has no image."""
    variables = [f"{name}={value}" for name, value in step.env.items()]
    programs.follow(["env", f"--chdir={partial}", *variables, *argv], _failure(step, argv))


def _in_container(step: StepSpec, argv: list[str], partial: Path) -> None:
    runtime, folder, name = step.runtime, step.folder, f"sparkgap-step-{Path(step.folder).name}"
    command = [runtime, "run", "--rm", "--name", name, "--pull", "never", "--network", "none", "--workdir", folder]
    # Rootless Podman already writes as the user.
    command += ["--user", f"{os.getuid()}:{os.getgid()}"] if runtime == "docker" else []
    for volume in (*(f"{each}:{each}:ro" for each in step.mounts), f"{partial}:{folder}"):
        command += ["--volume", volume]
    failure = _failure(step, argv)
    if programs.run(runtime, "container", "inspect", name)[0]:  # left over from a power cut
        containers.remove(runtime, name)
    try:
        with env_options({"HOME": "/tmp"} | step.env) as variables:
            programs.follow([*command, *variables, "--entrypoint", argv[0], step.image, *argv[1:]], failure)
    except BaseException:
        containers.remove(runtime, name)
        raise
