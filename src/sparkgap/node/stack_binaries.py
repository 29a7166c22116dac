"""Reads an engine's compiled libraries without loading them: the GPUs they were built for, and their operators."""

import ast
import contextlib
import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sparkgap.node.stack_source import dotted, parse

# A CUDA fat binary: this header and a size, then entries of a kind, a header size, a size, a target and flags.
FAT_BINARY = b"\x50\xed\x55\xba\x01\x00\x10\x00"
ENTRY = struct.Struct("<H2xIQ12xI8xQ")
PTX, ONE_GPU_ONLY, ONE_FAMILY_ONLY = 1, 0x100000, 0x200000
SCHEMA = re.compile(rb"(\w+)\((.*?)\) -> ")
LONGEST_SCHEMA = 4096


def _mapped(files: Iterable[Path]) -> Iterator[mmap.mmap]:
    for path in filter(Path.is_file, files):
        # An empty file cannot be mapped, and has nothing to find.
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            yield mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _each(data: mmap.mmap, sign: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(sign, at + 1)) >= 0:
        yield at


def gpu_targets(files: Iterable[Path]) -> list[str]:
    """As nvcc names them: `sm_120a`, `sm_120f`, `compute_80`."""
    return sorted({name for data in _mapped(files) for at in _each(data, FAT_BINARY) for name in _targets(data, at)})


def _targets(data: mmap.mmap, start: int) -> Iterator[str]:
    at = start + 16
    end = min(len(data), at + int.from_bytes(data[start + 8 : at], "little"))
    while at + ENTRY.size <= end:
        kind, header, size, target, flags = ENTRY.unpack_from(data, at)
        if header < ENTRY.size or not 30 <= target < 1000:
            return
        suffix = "a" if flags & ONE_GPU_ONLY else "f" if flags & ONE_FAMILY_ONLY else ""
        yield f"{'compute' if kind == PTX else 'sm'}_{target}{suffix}"
        at += header + size


def operators(files: Iterable[Path]) -> dict[str, int]:
    """The most arguments that each PyTorch operator takes, from the schemas that stand in the files as text."""
    most: dict[str, int] = {}
    for data in _mapped(files):
        for at in _each(data, b") -> "):
            if schema := SCHEMA.fullmatch(data[max(0, at - LONGEST_SCHEMA) : at + 5].rpartition(b"\0")[2]):
                words = re.sub(rb"\[[^]]*\]|\([^)]*\)", b"", schema[2]).split(b",")
                name, count = schema[1].decode(), sum(word.strip() not in (b"", b"*") for word in words)
                most[name] = max(count, most.get(name, 0))
    return {name: count for name, count in most.items() if count}  # A build for the CPU has stubs that take none.


def overlong_calls(source: str, takes: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Operators that every call in `source` gives too many arguments. Code that adapts has a shorter call as well."""
    fewest: dict[str, int] = {}
    for node in ast.walk(parse(source) or ast.Pass()):
        if isinstance(node, ast.Call) and (call := re.fullmatch(r"torch\.ops\._(?:moe_)?C\.(\w+)", dotted(node.func))):
            positional = sum(not isinstance(each, ast.Starred) for each in node.args)
            given = positional + sum(bool(keyword.arg) for keyword in node.keywords)
            fewest[call[1]] = min(given, fewest.get(call[1], given))
    for name, given in fewest.items():
        if given > takes.get(name, given):
            yield {"name": name, "given": given, "takes": takes[name]}
