"""What a launch asks of its engine, whether a flag or a variable says it, and however the engine spells it."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparkgap.checkpoint.shape import merged
from sparkgap.engines import ENGINES

FLAG = re.compile(r"--?[A-Za-z]")
# vLLM reads `1k` as 1000 and `1K` as 1024. SGLang reads `1M` as a million, and has `1Mi`.
SUFFIXES = {
    suffix: base**power
    for base, row in ((1000, "kmgt"), (1024, "KMGT"), (1024, ("Ki", "Mi", "Gi", "Ti")))
    for power, suffix in enumerate(row, 1)
}
SGLANG_SIZES = ("--context-length", "--max-total-tokens", "--chunked-prefill-size")
SHORT = {"-cc": "--compilation-config", "-sc": "--speculative-config", "-q": "--quantization"}
SHORT |= {"-ep": "--enable-expert-parallel", "-dp": "--data-parallel-size"}


class Range(NamedTuple):
    least: float = 1
    most: float = 2**50
    whole: bool = True


# The numbers that an engine's `spellings` may name, and the values that each may have.
QUANTITIES = {
    "context": Range(),
    "streams": Range(),  # requests served at once
    "drafts": Range(),  # tokens drafted in a step
    "fraction": Range(1e-9, 1, whole=False),  # of the GPU's memory that the engine takes
    "share_gib": Range(whole=False),  # the same, in GiB
    "pool_bytes": Range(least=0),  # the size of the KV cache
    "pool_tokens": Range(),
    "batch_tokens": Range(),  # in one step, of all requests
    "chunk": Range(),  # tokens of a prompt in one step
    "block": Range(),  # tokens in a page of the KV cache
    "graph_rows": Range(least=0),  # the largest CUDA graph, in tokens
    "graph_streams": Range(least=0),  # the same, in requests
    "tensor_ranks": Range(),
    "nodes": Range(),
    "expert_ranks": Range(),
    "temperature": Range(0, 100, whole=False),
    "top_p": Range(0, 1, whole=False),
}


def spellings(quantity: str) -> list[str]:
    """Those of every engine, since a `command` recipe may start any of them. Flags come before variables."""
    words = [word for engine in ENGINES.values() for word in engine.spellings.get(quantity, "").split()]
    return sorted(dict.fromkeys(words), key=lambda word: not word.startswith("-"))


class Option(NamedTuple):
    """A flag or a variable, and the value that a launch gives it."""

    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.name}{' ' if self.name.startswith('-') else '='}{self.text[:80]}".strip()

    @property
    def number(self) -> float | None:
        text = self.text.strip()
        digits = text.rstrip("kmgtKMGTi")
        suffix = text[len(digits) :]
        suffix = suffix.lower() if self.name in SGLANG_SIZES and len(suffix) == 1 else suffix
        try:
            count = int(digits) if suffix[:1].isupper() else float(digits)  # Only powers of ten take decimals.
            value = float(int(count * SUFFIXES[suffix]) if suffix else count)
        except (ValueError, KeyError, OverflowError):
            return None
        return value if math.isfinite(value) else None

    def is_within(self, allowed: Range) -> bool:
        value = self.number
        return value is not None and allowed.least <= value <= allowed.most and not (allowed.whole and value % 1)


def _flags(argv: Sequence[str]) -> list[Option]:
    """Each flag with the word after it, unless that is a flag too."""
    found = []
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        if FLAG.match(word):
            name, equals, text = word.partition("=")
            flag, dot, field = name.partition(".")
            flag = flag.replace("_", "-")
            text = text if equals or FLAG.match(following) else following
            found.append(Option(SHORT.get(flag, flag) + dot + field, text))
    return found


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class Options:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str], without: str = "") -> None:
        self.flags, self.env = [given for given in _flags(argv) if given.name != without], env

    def has(self, *flags: str) -> bool:
        return any(given.name in flags for given in self.flags)

    def text(self, *flags: str) -> str:
        """The last value, which is the one that an engine keeps."""
        return next((given.text for given in reversed(self.flags) if given.name in flags), "")

    def table(self, flag: str) -> dict[str, Any]:
        """A JSON flag, with the fields that are given as `--flag.field`."""
        fields = whole if isinstance(whole := _decoded(self.text(flag)), dict) else {}
        for given in self.flags:
            if given.name.startswith(f"{flag}."):
                value = _decoded(given.text)
                for key in reversed(given.name.split(".", 16)[1:]):
                    value = {key: value}
                fields = merged(fields, value)
        return fields

    def find_all(self, quantity: str) -> list[Option]:
        found = []
        for spelling in spellings(quantity):
            flag, _, field = spelling.partition(".")
            if field and (value := self.table(flag).get(field)) is not None:
                found.append(Option(spelling, value if isinstance(value, str) else json.dumps(value)))
            elif self.has(spelling):
                found.append(Option(spelling, self.text(spelling)))
            elif self.env.get(spelling):
                found.append(Option(spelling, self.env[spelling]))
        return found

    def first(self, quantity: str) -> Option | None:
        return next(iter(self.find_all(quantity)), None)

    def number(self, quantity: str) -> float:
        """0 if it is left to the engine, or out of range."""
        given = self.first(quantity)
        return (given.number or 0) if given and given.is_within(QUANTITIES[quantity]) else 0

    def count(self, quantity: str) -> int:
        return int(self.number(quantity))

    def streams(self) -> int:
        """How many requests the engine serves at once; 0 if that is left to it. vLLM's flag counts for one replica."""
        replicas = self.text("--data-parallel-size")
        return self.count("streams") * (int(replicas) if replicas.isdecimal() and self.has("--max-num-seqs") else 1)
