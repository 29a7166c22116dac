"""Builds an engine's virtual environment on this machine."""

import fcntl
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

from sparkgap.node import programs
from sparkgap.node.calls import CallError, call

BUILT = "sparkgap-requirements.txt"


def environment_folder(cache: Path, requirements: Sequence[str]) -> Path:
    return cache / "environments" / hashlib.sha256("\n".join(sorted(requirements)).encode()).hexdigest()[:12]


def is_built(folder: Path) -> bool:
    return (folder / BUILT).exists() and (folder / "bin/python").exists()


@call(timeout_s=None)
def build_environment(folder: str, requirements: list[str]) -> None:
    target = Path(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_built(target):
            return
        programs.follow(
            [sys.executable, "-I", "-m", "venv", "--clear", folder],
            CallError("could not make a virtual environment.", fix="sudo apt install python3-venv"),
        )
        # Compiling every module is most of an install. The first start compiles the few that the engine imports.
        programs.follow(
            [f"{folder}/bin/python", "-I", "-m", "pip", "install", "--no-input", "--no-compile", "--", *requirements],
            CallError("could not install the engine.", fix="check the network, and `requirements` in the recipe."),
        )
        (target / BUILT).write_text("\n".join(requirements) + "\n")
