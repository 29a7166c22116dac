"""Puts an engine on this machine: a virtual environment or an image."""

import fcntl
import hashlib
import os
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

from sparkgap.node import Refusal

Progress = Callable[[str], None]
BUILT = "sparkgap-requirements.txt"


def environment_folder(cache: Path, requirements: list[str]) -> Path:
    return cache / "environments" / hashlib.sha256("\n".join(sorted(requirements)).encode()).hexdigest()[:12]


def is_built(folder: Path) -> bool:
    return (folder / BUILT).exists() and (folder / "bin/python").exists()


def build_environment(progress: Progress, folder: str, requirements: list[str]) -> None:
    target = Path(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_built(target):
            return
        _run(
            progress,
            [sys.executable, "-I", "-m", "venv", "--clear", folder],
            Refusal("could not make a virtual environment.", fix="sudo apt install python3-venv"),
        )
        _run(
            progress,
            [f"{folder}/bin/python", "-I", "-m", "pip", "install", "--no-input", "--", *requirements],
            Refusal("could not install the engine.", fix="check the network, and `requirements` in the recipe."),
        )
        (target / BUILT).write_text("\n".join(requirements) + "\n")


def pull_image(progress: Progress, runtime: str, image: str) -> None:
    fix = f"check `docker_image` in the recipe, and `{runtime} login` if the image is private."
    _run(progress, [runtime, "pull", image], Refusal(f"could not pull {image}.", fix=fix))


def _run(progress: Progress, command: list[str], failure: Refusal) -> None:
    """Relay a long command's output, and end it if the head hangs up."""
    tail: deque[str] = deque(maxlen=8)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        assert child.stdout
        try:
            while sys.stdin not in select.select([sys.stdin, child.stdout], [], [])[0]:
                if not (data := os.read(child.stdout.fileno(), 2**16)):
                    child.wait()
                    break
                if lines := [line[:400] for line in data.decode(errors="replace").splitlines() if line.strip()]:
                    tail.extend(lines)
                    progress(lines[-1])
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        failure.detail = "\n".join(tail)
        raise failure
