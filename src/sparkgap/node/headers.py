"""The header of a safetensors file: which tensors it holds, and where. No tensor is read."""

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sparkgap.node.calls import CallError

MOST_HEADER_BYTES = 100_000_000  # the format's own limit
MOST_DIMENSIONS = 32
LENGTH_BYTES = 8

# Gives a file's first bytes, as many as it is asked for.
Start = Callable[[int], bytes]


class BadHeader(CallError):
    def __init__(self, name: str, why: str, fix: str = "download or copy that file again.") -> None:
        super().__init__(f"{name} {why}.", fix=fix)


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # Counted from the header's `data_start`.
    start: int
    end: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    data_start: int
    file_size: int  # what the header says that the file has

    def require_size(self, name: str, size: int) -> None:
        if size != self.file_size:
            how = "is cut off" if size < self.file_size else "is too long"
            raise BadHeader(name, f"{how}: it has {size:,} bytes, and its header says {self.file_size:,}")


def read_header(path: Path) -> Header:
    """Reads the header of a local file. Raises BadHeader if it is damaged, or the file has another size."""
    size = path.stat().st_size
    header = parse_header(str(path), size, functools.partial(local_start, path))
    header.require_size(str(path), size)
    return header


def local_start(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def parse_header(name: str, size: int, start: Start) -> Header:
    """Parses and validates a header. A file whose tensors are cut off passes; `Header.require_size` finds that."""
    if size < LENGTH_BYTES:
        raise BadHeader(name, f"is cut off: it has {size} bytes")
    length = int.from_bytes(first := start(LENGTH_BYTES), "little")
    if first == b"version ":
        raise BadHeader(name, "is a Git LFS pointer, not the weights", fix="run `git lfs pull` in that folder.")
    if length > MOST_HEADER_BYTES:
        raise BadHeader(name, f"is not safetensors: it claims a header of {length:,} bytes, over the limit of 100 MB")
    if LENGTH_BYTES + length > size:
        raise BadHeader(name, f"is cut off: it has {size:,} bytes, and claims a header of {length:,}")
    try:
        entries = json.loads(start(LENGTH_BYTES + length)[LENGTH_BYTES:].decode())
        if not isinstance(entries, dict) or not isinstance(metadata := entries.pop("__metadata__", None) or {}, dict):
            raise ValueError("it is not a table of tensors")
        tensors = {key: _tensor(key, entry) for key, entry in entries.items()}
        return Header(tensors, metadata, LENGTH_BYTES + length, LENGTH_BYTES + length + _data_bytes(tensors))
    except (ValueError, RecursionError) as error:
        raise BadHeader(name, f"has a damaged header: {str(error)[:200]}") from error


@functools.lru_cache(64)
def bits_of(dtype: str) -> int:
    """The bits of one element. Every type but BOOL has its width in its name, so a new one needs no entry here."""
    if dtype == "BOOL":
        return 8
    if not (width := re.fullmatch(r"(?:BF|F|I|U|C)(4|6|8|16|32|64)(?:_\w+)?", dtype)):
        raise ValueError(f"{dtype[:20]!r} is not a type")
    return int(width[1])


@functools.lru_cache(1024, typed=True)
def _size_in_bits(dtype: str, *shape: int) -> int:
    """Cached, since a model may have 200,000 tensors of a few dozen shapes."""
    if len(shape) > MOST_DIMENSIONS or not all(type(side) is int and 0 <= side < 2**63 for side in shape):
        raise TypeError
    return math.prod(shape) * bits_of(dtype)


def _tensor(name: str, entry: Any) -> Tensor:
    try:
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if not (type(shape) is list and type(start) is type(end) is int and 0 <= start <= end < 2**63):
            raise TypeError
        bits = _size_in_bits(dtype, *shape)
    except (TypeError, KeyError) as error:
        raise ValueError(f"{name[:80]} lacks a proper dtype, shape or data_offsets") from error
    if bits != 8 * (end - start):
        raise ValueError(f"{name[:80]} has {end - start:,} bytes, which is not what its type and shape take")
    return Tensor(dtype, tuple(shape), start, end)


def _data_bytes(tensors: dict[str, Tensor]) -> int:
    reached = 0
    for start, end in sorted(tensor[2:] for tensor in tensors.values()):
        if start != reached:
            raise ValueError(f"its tensors {'overlap' if start < reached else 'leave a gap'} at byte {reached:,}")
        reached = end
    return reached
