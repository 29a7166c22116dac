"""Describes the engines that an image, an environment or a folder holds. It loads no weights and imports no engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sparkgap.node import stack_binaries, stack_imports, stack_models
from sparkgap.node.runs import plain_environment
from sparkgap.node.stack_source import Packages, read

ENGINES = ("vllm", "sglang", "tensorfold")
FLAG = re.compile(r"""["'](--[a-z][\w-]*)""")
FIELD = re.compile(r"^    ([a-z]\w*): ", re.M)  # Both engines make flags from the fields of classes.
CHOICES = re.compile(r"^(\w+?(?:Backend|BACKEND))(?:_CHOICES)?(?::[^=\n]*)? = (?:Literal)?\[([^\]*]*)\]$", re.M)
# Run by the engine's own Python, which alone knows where its packages are. Finding a package does not import it.
WHERE = """import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
placed = {name: list(spec.submodule_search_locations or ()) for name, spec in specs.items() if spec}
print("\\n" + json.dumps([sys.path, placed]))
"""


def answer(
    architecture: str, parts: list[str], package: str, program: str, env: dict[str, str], folder: str = ""
) -> dict[str, Any]:
    """Describes the packages in `folder`, or else the installation that `program` would run in."""
    engines = list(dict.fromkeys(filter(None, [*ENGINES, package])))
    if folder:
        return describe(Packages.in_folder(Path(folder)), architecture, parts, engines)
    env = plain_environment() | env
    found = shutil.which(program, path=env.get("PATH"))
    described = describe(_packages_of(interpreter(found, env), env, engines), architecture, parts, engines)
    if found and Path(found).name == "tensorfold-native":
        described["declared_flags"] = _declared_flags(found, env)
    toolkit = env.get("CUDA_HOME") or env.get("CUDA_PATH") or "/usr/local/cuda"
    path = f"{env.get('PATH', '')}:{os.environ.get('PATH', '')}:{toolkit}/bin"
    described["compilers"] = [name for name in ("nvcc", "ninja") if shutil.which(name, path=path)]
    return described | {"has_program": bool(found), "wrapped": not (found and _own_python(found))}


def _declared_flags(program: str, env: dict[str, str]) -> dict[str, list[str]]:
    """TensorFold is a binary with no source to read, but it lists its flags, and the values of some."""
    try:
        done = subprocess.run([program, "capabilities", "--json"], env=env, input=b"", capture_output=True, timeout=60)
        flags = json.loads(done.stdout)["serve"]["flags"]
        return {flag: [str(value) for value in about.get("values") or []] for flag, about in flags.items()}
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def interpreter(program: str | None, env: dict[str, str]) -> str:
    """The Python that runs a program. For a shell script it is a guess: the one beside it, or the PATH's."""
    candidates = [_own_python(program), str(Path(os.path.realpath(program)).with_name("python3"))] if program else []
    found = (shutil.which(each, path=env.get("PATH")) for each in (*candidates, "python3") if each)
    return next(filter(None, found), sys.executable)


def _own_python(program: str) -> str:
    if re.fullmatch(r"python[\d.]*", Path(program).name):
        return program
    with open(program, "rb") as file:
        named = re.match(rb"#! *(?:/usr/bin/env +)?((?:/\S*)?python[\d.]*)\s", file.readline(1000))
    return os.fsdecode(named[1]) if named else ""


def _packages_of(python: str, env: dict[str, str], engines: Sequence[str]) -> Packages:
    command = [python, "-c", WHERE, *engines, *stack_imports.LIBRARIES]
    done = subprocess.run(command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    if done.returncode:
        raise OSError(f"{python} did not start")
    folders, placed = json.loads(done.stdout.splitlines()[-1])
    return Packages(filter(os.path.isdir, folders), placed)


def describe(packages: Packages, architecture: str, parts: list[str], engines: Sequence[str]) -> dict[str, Any]:
    known = (*engines, *stack_imports.LIBRARIES, "flashinfer_cubin")
    present = [name for name in known if any(packages.files(name, ".py"))]
    torch = "".join(read(place / "version.py") for place in packages.places("torch"))
    return {
        "folders": [str(folder) for folder in packages.folders],
        "versions": {name: packages.version(name) for name in present},
        "torch_cuda": "".join(re.findall(r"""^cuda\b.*= ['"]([\d.]+)['"]""", torch, re.M)[:1]),
        "engines": {name: _engine(packages, name, architecture, parts) for name in present if name in engines},
    }


def _engine(packages: Packages, name: str, architecture: str, parts: list[str]) -> dict[str, Any]:
    sources = packages.sources(name)
    texts = [text for each in (name, *packages.plugins(name)) for text in packages.sources(each).values()]
    of_options = [text for path, text in sources.items() if re.search("arg|/config", packages.short(name, path))]
    binaries = _binaries(packages, name)
    calls = "".join(text for path, text in sources.items() if packages.short(name, path) == "vllm/_custom_ops.py")
    return {
        "flags": sorted(_flags(texts, of_options)),
        "backends": _backends(of_options),
        "pins": {library: pin for library in stack_imports.LIBRARIES if (pin := packages.pin(name, library))},
        "missing_names": list(stack_imports.missing_names(packages, name)),
        "gpu_targets": stack_binaries.gpu_targets(binaries),
        "overlong_calls": list(stack_binaries.overlong_calls(calls, stack_binaries.operators(binaries))),
        "draft_rules": _draft_rules("".join(text for path, text in sources.items() if path.name == "speculative.py")),
        "model": stack_models.describe(packages, name, architecture, parts) if architecture else None,
    }


def _binaries(packages: Packages, engine: str) -> list[Path]:
    """The engine's general kernels. Its other libraries are for one GPU or another on purpose."""
    if engine == "sglang":
        return [path for path in packages.files("sgl_kernel", ".so") if path.name.startswith("common_ops")]
    return [path for place in packages.places(engine) for name in ("_C*.so", "_moe_C*.so") for path in place.glob(name)]


def _flags(texts: Iterable[str], of_options: Iterable[str]) -> set[str]:
    """Every flag that the engine may have, and many that it has not: one that is absent is surely unknown."""
    named = {flag for text in texts for flag in FLAG.findall(text)}
    fields = {f"--{field}" for text in of_options for field in FIELD.findall(text)}
    return {flag.replace("_", "-") for flag in named | fields}


def _backends(of_options: Iterable[str]) -> dict[str, list[str]]:
    """The choices of each `--*-backend` flag that has a plain list of them, by its letters alone."""
    found: dict[str, list[str]] = {}
    for text in of_options:
        for name, listed in CHOICES.findall(text) if "ackend" in text or "ACKEND" in text else []:
            found.setdefault(name.replace("_", "").lower(), []).extend(re.findall(r'"([\w-]+)"', listed))
    return found


def _draft_rules(config: str) -> list[str]:
    """What this vLLM asks of a DSpark draft length."""
    before, multiple, _ = config.partition("must be divisible by {n_predict")
    exempt = "dspark" in "".join(before.splitlines()[-22:]).lower()
    rules = {"multiple": bool(multiple) and not exempt, "whole-block": "dspark_block_size or larger" in config}
    return [rule for rule, holds in rules.items() if holds]
