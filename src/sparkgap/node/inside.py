"""Runs one function of this very program where the engine lives: in its image, or under its Python."""

import json
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

from sparkgap.node import containers
from sparkgap.node.runs import plain_environment

# The program comes on standard input, so the image needs no mount. The answer is a JSON object.
# It ends itself in time, even if the head hangs up and nobody waits for it.
BOOTSTRAP = """import faulthandler, importlib, json, sys, tempfile
faulthandler.dump_traceback_later(float(sys.argv[4]), exit=True)
program = tempfile.NamedTemporaryFile()
program.write(sys.stdin.buffer.read())
program.flush()
sys.path.insert(0, program.name)
function = getattr(importlib.import_module("sparkgap.node." + sys.argv[1]), sys.argv[2])
print("\\n" + json.dumps(function(**json.loads(sys.argv[3]))))
"""


class NoAnswer(Exception):
    """The function did not run to its end. That says little of whether the engine would."""


def in_image(runtime: str, image: str, options: list[str], function: str, timeout_s: float, **arguments: object) -> Any:
    name = f"sparkgap-probe-{secrets.token_hex(4)}"
    start = [runtime, "run", "--rm", "--interactive", "--pull", "never", "--name", name, *options]
    try:
        return under([*start, "--entrypoint", "python3", image], {}, function, timeout_s, **arguments)
    except NoAnswer:
        containers.remove(runtime, name)  # Ending the client does not end its container.
        raise


def under(python: list[str], variables: dict[str, str], function: str, timeout_s: float, **arguments: object) -> Any:
    """`function` is `module:name`."""
    command = [*python, "-c", BOOTSTRAP, *function.split(":"), json.dumps(arguments), str(timeout_s + 5)]
    program, env = Path(sys.path[0]).read_bytes(), plain_environment() | variables
    try:
        done = subprocess.run(command, input=program, env=env, cwd="/", capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"no answer in {timeout_s:g} s") from None
    except OSError as error:
        raise NoAnswer(f"{python[0]}: {error.strerror}") from None
    # A library may still print as the process ends.
    answers = [line for line in done.stdout.splitlines() if line.startswith(b'{"')]
    if done.returncode or not answers:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
        raise NoAnswer(next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])[:400])
    return json.loads(answers[-1])
