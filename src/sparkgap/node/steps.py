"""Runs a recipe's step: commands in a container that has no network, and can write only the step's own folder."""

import contextlib
import fnmatch
import os
from pathlib import Path
from typing import Any

from sparkgap.node import CallError, children, containers, derived
from sparkgap.node.partial import drop_from_memory


def run(
    progress: children.Progress, folder: str, title: str, image: str, step: dict[str, Any], container: dict[str, Any]
) -> None:
    """`image` is the fingerprint to record."""
    with derived.making(folder, image) as partial:
        for source, names in step["start_from"]:
            derived.take_over(source, names or derived.file_names(source), partial)
        try:
            for argv in step["run"]:
                _in_container(progress, title, argv, step["env"], f"{partial}:{folder}", **container)
        finally:
            _forget_reads(step["reads"])
        made = [str(path.relative_to(partial)) for path in partial.rglob("*")]
        if absent := [pattern for pattern in step["makes"] if not fnmatch.filter(made, pattern)]:
            raise CallError(
                f"the step `{title}` ended without making {', '.join(absent)}.",
                fix="its image may not be the one that the recipe was written for; see the `image` setting.",
            )


def _in_container(
    progress: children.Progress,
    title: str,
    argv: list[str],
    env: dict[str, str],
    output: str,
    *,
    runtime: str,
    image: str,
    mounts: list[str],
) -> None:
    folder = output.partition(":")[2]
    name = f"sparkgap-step-{Path(folder).name}"
    command = [runtime, "run", "--rm", "--name", name, "--pull", "never", "--network", "none", "--workdir", folder]
    # Rootless Podman already writes as the user.
    command += ["--user", f"{os.getuid()}:{os.getgid()}"] if runtime == "docker" else []
    for volume in (*(f"{each}:{each}:ro" for each in mounts), output):
        command += ["--volume", volume]
    for variable, value in ({"HOME": "/tmp"} | env).items():
        command += ["--env", f"{variable}={value}"]
    failure = CallError(f"the step `{title}` failed in {argv[0]}.", fix="mend what it reports, and try again.")
    if containers.ask(runtime, "container", "inspect", name)[0]:  # left by a run that lost its power
        containers.remove(runtime, name)
    try:
        children.run(progress, [*command, "--entrypoint", argv[0], image, *argv[1:]], failure)
    except BaseException:
        containers.remove(runtime, name)
        raise


def _forget_reads(folders: list[str]) -> None:
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        with contextlib.suppress(OSError), path.open("rb") as file:
            drop_from_memory(file)
