"""SGLang's real argument parser, from its pinned wheel. Tests that use it carry the `engine` marker.

SGLang cannot run without a GPU. Its parser is built in a process of its own, where PyTorch and its other
dependencies are mocks; the flags, their types and their choices are the wheel's.
"""

import argparse
import hashlib
import importlib.machinery
import json
import os
import subprocess
import sys
import tempfile
import types
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

VERSION = "1.0.1"
SHA256 = "c466be135c27d0366d0f9ccc00ba4a6e6cd01b0edfe7e43a1e1955cf5c1da0f0"
PLATFORM = ["--platform", "manylinux_2_34_x86_64", "--python-version", "3.11", "--only-binary", ":all:"]
MSGSPEC = "msgspec==0.23.0"  # The arguments are declared as its structs.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkgap-testbed"


class Refused(Exception):
    """What `sglang serve` would print before it exits."""


def parse(args):
    """SGLang's value for every argument, by field name, given the words after `sglang serve`."""
    return _ask("parse", *args)


def flags():
    """Every flag's `dest`, `nargs` and `choices`, as JSON data: for a stand-in that cannot see the cache."""
    return _ask("flags")


def source():
    """The folder that holds the `sglang` package's Python files, fetched at first use."""
    folder = CACHE / f"sglang-{VERSION}-{sys.implementation.cache_tag}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            pip, unpacked = [sys.executable, "-m", "pip", "--quiet"], Path(scratch, "unpacked")
            subprocess.run([*pip, "download", "--no-deps", *PLATFORM, "-d", scratch, f"sglang=={VERSION}"], check=True)
            (wheel,) = Path(scratch).glob("*.whl")
            assert hashlib.sha256(wheel.read_bytes()).hexdigest() == SHA256
            with zipfile.ZipFile(wheel) as files:
                files.extractall(unpacked, [name for name in files.namelist() if name.endswith(".py")])
            subprocess.run([*pip, "install", "--no-deps", "--target", unpacked, MSGSPEC], check=True)
            if not folder.exists():
                unpacked.rename(folder)
    return folder


def _ask(*words):
    done = subprocess.run([sys.executable, "-I", "-S", __file__, source(), *words], capture_output=True, text=True)
    if done.returncode == 2:
        raise Refused(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class _MockedDependencies:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ("sglang", *sys.stdlib_module_names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__version__="0")

    def exec_module(self, module):
        pass


def _real_parser(folder):
    sys.path.insert(0, folder)
    importlib.import_module("msgspec")
    sys.meta_path.append(_MockedDependencies())
    sys.modules["meteorjson"] = json
    sys.modules["sglang.srt.arg_groups.overrides"] = MagicMock()  # It acts after parsing, and loads tokenizers.
    for name in ("sglang", "sglang.kernels", "sglang.kernels.ops"):  # Their `__init__` files load the kernels.
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [f"{folder}/{name.replace('.', '/')}"]
    parser = argparse.ArgumentParser(prog="sglang serve")
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    return parser


def _answer(folder, question, *args):
    parser = _real_parser(folder)
    if question == "parse":
        return vars(parser.parse_args(args))
    return {
        flag: {"dest": action.dest, "nargs": action.nargs, "choices": action.choices and list(action.choices)}
        for flag, action in parser._option_string_actions.items()
    }


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:]), default=str))
