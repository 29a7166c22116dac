"""Runs the plugin's kernel benchmark where the engine lives: in its image, or under its Python."""

import secrets
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sparkgap.node import containers, programs, python_path
from sparkgap.node.calls import CallError, call
from sparkgap.node.stack_scan import interpreter

LONGEST_S = 1200
MODULE = ["-m", "sparkgap_vllm.benchmark"]


@dataclass(frozen=True)
class Table:
    text: str  # as far as it got
    complaint: str = ""  # the end of its output, if it failed


@call(timeout_s=None)
def run(plugin: str, runtime: str, image: str, options: list[str], program: str, env: dict[str, str]) -> Table:
    """`plugin` is the package's folder. With no `image`, it runs under the Python of `program`, as `env` finds it."""
    name = f"sparkgap-probe-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(plugin, f"{folder}/sparkgap_vllm", ignore=shutil.ignore_patterns("__pycache__"))
        (table := Path(folder, "table")).touch()
        env = python_path.resolved(python_path.with_first(folder, env), runtime, image)
        # No bytecode, since a container's would be root's and could not be removed.
        variables = [f"PYTHONPATH={env['PYTHONPATH']}", "PYTHONDONTWRITEBYTECODE=1"]
        if image:
            command = [runtime, "run", "--rm", "--name", name, "--pull", "never", "--network", "none", *options]
            command += ["--oom-score-adj", "800", "--volume", f"{folder}:{folder}"]
            command += [*(f"--env={each}" for each in variables), "--entrypoint", "python3", image]
        else:
            command = ["env", *variables, interpreter(shutil.which(program, path=env.get("PATH")), env)]
        try:
            programs.follow([*command, *MODULE, str(table)], CallError("failed"), LONGEST_S)
        except CallError as error:
            return Table(table.read_text(), error.detail or "It printed nothing.")
        finally:
            if image:
                containers.remove(runtime, name)  # Ending the client does not end its container.
        return Table(table.read_text())
