"""Questions to Docker or Podman, whose command lines agree on all that is asked here."""

import subprocess


def ask(*command: str, timeout_s: float = 20) -> tuple[bool, str]:
    """Whether a program succeeded, and its output or its complaint."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {timeout_s:g} s"
    except OSError as error:
        return False, str(error.strerror)
    return done.returncode == 0, (done.stderr if done.returncode else done.stdout).strip()


def main_pid(runtime: str, name: str) -> int | None:
    found, pid = ask(runtime, "container", "inspect", "--format", "{{.State.Pid}}", name)
    return int(pid) or None if found and pid.isdigit() else None


def remove(runtime: str, name: str) -> str:
    """Kill and remove a container. Returns why it may still be there, or nothing."""
    ask(runtime, "kill", name)  # Podman's `rm --force` would wait ten seconds first.
    ask(runtime, "rm", "--force", name, timeout_s=60)
    answered, listed = ask(runtime, "ps", "--all", "--quiet", "--filter", f"name={name}$")
    return f"container {name} is still there" if answered and listed else listed
