"""What a checkpoint holds, summed up from its configuration, its index and its shards' headers."""

import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sparkgap.core.errors import SparkgapError
from sparkgap.node.headers import BadHeader, Header, bits_of, parse_header

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
MOST_JSON_BYTES = {CONFIG: 2**25, INDEX: 2**27}
MOST_GROUPS = 100_000
NUMBERED_SHARD = re.compile(r"(model-)(\d{5})(-of-(0\d{4})\.safetensors)")
REPEATED = re.compile(r"experts\.\d+")
ENGRAM_TABLE = ".engram.embed."

# Gives the first bytes of the file of that name.
Source = Callable[[str, int], bytes]


class Group(NamedTuple):
    """Tensors that differ only in their expert's number, which is `N` in the name."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    tensors: int

    @property
    def size(self) -> int:
        return self.tensors * math.prod(self.shape) * bits_of(self.dtype) // 8


@dataclass(frozen=True)
class Fault:
    kind: Literal["missing", "damaged", "config"]
    message: str
    fix: str = "download or copy that file again."


@dataclass(frozen=True)
class Contents:
    config: dict[str, Any] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    # Whether `groups` has every tensor. A shard that is cut off after its header still counts.
    complete: bool = False

    @property
    def parts(self) -> set[str]:
        return {group.name.partition(".")[0] for group in self.groups}


def summarise(sizes: Mapping[str, int], source: Source, each: Callable[..., Iterable[Any]] = map) -> Contents:
    """Reads a checkpoint through `source`. `sizes` has every file by name, and `each` may be a parallel `map`."""
    faults: list[Fault] = []
    config = _read_json(CONFIG, sizes, source, faults)
    shards = _shards(sizes, _read_json(INDEX, sizes, source, faults).get("weight_map"))
    faults += [Fault(kind="missing", message=f"{name} is missing.") for name in shards if name not in sizes]
    counts: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
    read = 0
    present = [name for name in shards if name in sizes]
    for header, fault in each(lambda name: _read_shard(name, sizes[name], source), present):
        faults += [Fault(kind="damaged", message=fault.cause, fix=fault.fix)] if fault else []
        if header:
            read += 1
            counts.update(
                (REPEATED.sub("experts.N", name), one.dtype, one.shape) for name, one in header.tensors.items()
            )
        if len(counts) > MOST_GROUPS:
            raise SparkgapError(f"it has over {MOST_GROUPS:,} kinds of tensor.")
    groups = [Group(*key, count) for key, count in counts.items()]
    return Contents(config=config, groups=groups, faults=faults, complete=bool(groups) and read == len(shards))


def _read_json(name: str, sizes: Mapping[str, int], source: Source, faults: list[Fault]) -> dict[str, Any]:
    if name not in sizes:
        return {}
    try:
        if sizes[name] > MOST_JSON_BYTES[name]:
            raise ValueError(f"it is over {MOST_JSON_BYTES[name] // 2**20} MiB")
        found = json.loads(source(name, sizes[name]) if sizes[name] else b"")
        if not isinstance(found, dict):
            raise ValueError("it is not a JSON object")
        return found
    except (ValueError, RecursionError) as error:
        faults.append(Fault(kind="config", message=f"{name} cannot be read: {str(error)[:200]}."))
        return {}


def _shards(sizes: Mapping[str, int], weight_map: object) -> list[str]:
    """The files that an engine would load, whether or not they are there."""
    if isinstance(weight_map, dict):
        # A pack may list Engram's tables and leave them to the original checkpoint.
        named = {
            file
            for tensor, file in weight_map.items()
            if isinstance(file, str) and (ENGRAM_TABLE not in tensor or file in sizes)
        }
        named = set(map(posixpath.normpath, named))
        # A repository may keep the index of the model that it was made from.
        if named & sizes.keys() or not any(name.endswith(".safetensors") for name in sizes):
            return sorted(name for name in named if name.endswith(".safetensors"))
    if "model.safetensors" in sizes:
        return ["model.safetensors"]
    found = {name for name in sizes if name.endswith(".safetensors") and "/" not in name}
    if numbered := next(filter(None, map(NUMBERED_SHARD.fullmatch, sorted(found))), None):
        first = min(1, int(numbered[2]))
        found |= {f"model-{number:05}{numbered[3]}" for number in range(first, first + int(numbered[4]))}
    return sorted(found)


def _read_shard(name: str, size: int, source: Source) -> tuple[Header | None, BadHeader | None]:
    header = None
    try:
        header = parse_header(name, size, lambda count: source(name, count))
        header.require_size(name, size)
    except BadHeader as fault:
        return header, fault
    return header, None
