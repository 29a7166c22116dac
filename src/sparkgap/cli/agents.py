"""Starts a coding agent with what `connect` prints for it. The user's own configuration files stay as they are."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from sparkgap.core.errors import SparkgapError

# By client, its program and the npm package that has it.
PROGRAMS = {
    "opencode": ("opencode", "opencode-ai"),
    "claude-code": ("claude", "@anthropic-ai/claude-code"),
    "codex": ("codex", "@openai/codex"),
}


def run_agent(client: str, configuration: str, arguments: list[str]) -> NoReturn:
    program, package = PROGRAMS[client]
    if not (path := shutil.which(program)):
        raise SparkgapError(f"`{program}` is not installed.", fix=f"run `npm install -g {package}`.")
    options, variables = invocation(client, configuration)
    argv, env = [path, *options, *arguments], os.environ | variables
    if sys.platform == "win32":  # Its exec would return to the prompt while the agent runs.
        sys.exit(subprocess.call(argv, env=env))
    os.execve(path, argv, env)


def invocation(client: str, configuration: str) -> tuple[list[str], dict[str, str]]:
    """Returns the agent's options and variables. The key is only ever in a variable."""
    first, _, rest = configuration.partition("\n")
    if client == "opencode":
        return [], {"OPENCODE_CONFIG_CONTENT": rest}
    exports = first[first.index("export ") :] if client == "codex" else configuration
    variables = dict(word.split("=", 1) for word in shlex.split(exports) if word != "export")
    return list(_overrides(tomllib.loads(rest))) if client == "codex" else [], variables


def _overrides(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _overrides(value, f"{prefix}{key}.")
        else:
            yield from ("-c", f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}")
