"""Finds and removes containers. Docker and Podman take the same commands for this."""

from sparkgap.node import programs


def main_pid(runtime: str, name: str) -> int | None:
    found, pid = programs.run(runtime, "container", "inspect", "--format", "{{.State.Pid}}", name)
    return int(pid) or None if found and pid.isdigit() else None


def remove(runtime: str, name: str) -> str:
    """Kills and removes a container. Returns why it may still be there, or an empty string if it is gone."""
    programs.run(runtime, "kill", name)  # Podman's `rm --force` would wait ten seconds first.
    programs.run(runtime, "rm", "--force", name, timeout_s=60)
    answered, listed = programs.run(runtime, "ps", "--all", "--quiet", "--filter", f"name={name}$")
    return f"container {name} is still there" if answered and listed else listed
