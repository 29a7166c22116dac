"""Compiles the reader's C and loads it, which takes under a second. Triton needs the same compiler, so vLLM has one."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path
from typing import Any

from sparkgap_vllm.errors import Refusal

SOURCES = Path(__file__).parent / "native"
OPTIONS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread")
# Each function's result, and then its arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "reader_open": (c_void_p, c_void_p, c_void_p, c_void_p),
    "reader_read": (c_bool, c_void_p, c_int64, c_void_p, c_int64, c_void_p),
    "reader_expect": (None, c_void_p, c_int64, c_void_p, c_int64),
    "reader_close": (None, c_void_p),
    "server_open": (c_void_p,),
    "server_run": (None, c_void_p, c_void_p, c_void_p, c_int64),
    "server_wake": (None, c_void_p),
    "server_stop": (None, c_void_p),
    "server_close": (None, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """A call of one of its functions releases Python's lock."""
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    fix = "Install gcc or name a compiler in CC, and let TMPDIR be a folder whose programs may run."
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = [*compiler, *OPTIONS, str(SOURCES / "server.c"), "-o", path := f"{folder}/engram.so"]
            subprocess.run(command, check=True, capture_output=True, text=True)
            loaded = ctypes.CDLL(path, use_errno=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "") or error
        raise Refusal(f"cannot build the reader of Engram's tables. {fix}\n{cause}") from None
    for name, (result, *arguments) in FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
