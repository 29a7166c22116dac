"""Finds and removes containers. Docker and Podman take the same commands for this."""

import contextlib
import json
import os
from pathlib import Path

from sparkgap.node import programs
from sparkgap.node.disk import own_folder

MOUNT = "/cache"


def main_pid(runtime: str, name: str) -> int | None:
    found, pid = programs.run(runtime, "container", "inspect", "--format", "{{.State.Pid}}", name)
    return int(pid) or None if found and pid.isdigit() else None


def remove(runtime: str, name: str) -> str:
    """Kills and removes a container. Returns why it may still be there, or an empty string if it is gone."""
    programs.run(runtime, "kill", name)  # Podman's `rm --force` would wait ten seconds first.
    if runtime == "docker":  # Rootless Podman writes as the user.
        _give_caches_back(runtime, name)
    programs.run(runtime, "rm", "--force", name, timeout_s=60)
    answered, listed = programs.run(runtime, "ps", "--all", "--quiet", "--filter", f"name={name}$")
    return f"container {name} is still there" if answered and listed else listed


def _give_caches_back(runtime: str, name: str) -> None:
    """Gives what a container wrote as root to the owner of its cache folders, who could not delete it otherwise."""
    found, text = programs.run(runtime, "container", "inspect", name)
    about = json.loads(text)[0] if found else {}
    for mount in about.get("Mounts") or []:
        if mount["RW"] and _is_ours(mount["Source"]) and _has_others_files(mount["Source"]):
            run = [runtime, "run", "--rm", "--pull", "never", "--network", "none", "--user", "0"]
            chown = ["--entrypoint", "chown", about["Image"], "--recursive", "--no-dereference", f"--reference={MOUNT}"]
            programs.run(*run, "--volume", f"{mount['Source']}:{MOUNT}", *chown, MOUNT)


def _is_ours(folder: str) -> bool:
    """A recipe's own mounts are left alone."""
    return Path(folder).parent.resolve() == own_folder("cache").resolve()


def _has_others_files(folder: str) -> bool:
    with contextlib.suppress(OSError):
        owner = os.stat(folder).st_uid
        return any(path.lstat().st_uid != owner for path in Path(folder).rglob("*"))
    return False
