"""What a launch asks of its engine, whether a flag or a variable says it, and however the engine spells it."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkgap.checkpoint.shape import merged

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


@dataclass(frozen=True)
class Quantity:
    # Flags, fields of a JSON flag as `--flag.field`, and variables. The first one given counts.
    spellings: str
    least: float = 1
    most: float = 2**50
    whole: bool = True
    automatic: tuple[str, ...] = ()  # beside `auto`, words that leave the choice to the engine
    at_start: bool = True  # A default for requests is judged only when one relies on it.


QUANTITIES = {
    "context": Quantity("--max-model-len --context-length --context CONTEXT_LENGTH", automatic=("-1",)),
    "streams": Quantity(
        "--max-num-seqs --max-running-requests --parallel --streams MAX_RUNNING_REQUESTS TF_DS_STREAMS"
    ),
    "drafts": Quantity(
        "--speculative-config.num_speculative_tokens --spec-tokens --speculative-dspark-block-size DSPARK_BLOCK_SIZE"
    ),
    "fraction": Quantity("--gpu-memory-utilization --mem-fraction-static MEM_FRACTION_STATIC", 1e-9, 1, whole=False),
    "share_gib": Quantity("--gpu-memory-utilization-gb", whole=False),  # of a patch for Sparks
    "pool_bytes": Quantity("--kv-cache-memory-bytes --kv-cache-memory", least=0),
    "pool_tokens": Quantity("--max-total-tokens --pool MAX_TOTAL_TOKENS TF_DS_POOL"),
    "batch_tokens": Quantity("--max-num-batched-tokens"),
    "chunk": Quantity("--chunked-prefill-size CHUNKED_PREFILL_SIZE", automatic=("-1", "0")),
    "block": Quantity("--block-size --page-size"),
    "graph_rows": Quantity("--max-cudagraph-capture-size --compilation-config.max_cudagraph_capture_size", least=0),
    "graph_streams": Quantity("--cuda-graph-max-bs-decode --cuda-graph-max-bs CUDA_GRAPH_MAX_BS_DECODE", least=0),
    "tensor_ranks": Quantity("--tensor-parallel-size -tp --tp-size --tp TP_SIZE TF_TP_WORLD"),
    "nodes": Quantity("--nnodes NNODES"),
    "expert_ranks": Quantity("--ep-size --expert-parallel-size --ep EP_SIZE"),
    "temperature": Quantity(
        "--override-generation-config.temperature --temperature", 0, 100, whole=False, at_start=False
    ),
    "top_p": Quantity("--override-generation-config.top_p --top-p", 0, 1, whole=False, at_start=False),
}


class Given(NamedTuple):
    where: str
    text: str

    def __str__(self) -> str:
        return f"{self.where}{' ' if self.where.startswith('-') else '='}{self.text[:80]}".strip()

    @property
    def number(self) -> float | None:
        text = self.text.strip()
        digits = text.rstrip("kmgtKMGTi")
        suffix = text[len(digits) :]
        suffix = suffix.lower() if self.where in SGLANG_SIZES and len(suffix) == 1 else suffix
        try:
            count = int(digits) if suffix[:1].isupper() else float(digits)  # Only powers of ten take decimals.
            value = float(int(count * SUFFIXES[suffix]) if suffix else count)
        except (ValueError, KeyError, OverflowError):
            return None
        return value if math.isfinite(value) else None

    def suits(self, quantity: Quantity) -> bool:
        value = self.number
        return value is not None and quantity.least <= value <= quantity.most and not (quantity.whole and value % 1)


def _flags(argv: Sequence[str]) -> list[Given]:
    """Each flag with the word after it, unless that is a flag too."""
    found = []
    for word, following in zip(argv, [*argv[1:], ""], strict=True):
        if FLAG.match(word):
            name, equals, text = word.partition("=")
            flag, dot, field = name.partition(".")
            flag = flag.replace("_", "-")
            text = text if equals or FLAG.match(following) else following
            found.append(Given(SHORT.get(flag, flag) + dot + field, text))
    return found


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class Options:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.flags, self.env = _flags(argv), env

    def has(self, *flags: str) -> bool:
        return any(given.where in flags for given in self.flags)

    def text(self, *flags: str) -> str:
        """The last value, which is the one that an engine keeps."""
        return next((given.text for given in reversed(self.flags) if given.where in flags), "")

    def is_on(self, variable: str) -> bool:
        return self.env.get(variable, "").strip().lower() not in ("", "0", "false", "off", "no")

    def table(self, flag: str) -> dict[str, Any]:
        """A JSON flag, with the fields that are given as `--flag.field`."""
        fields = whole if isinstance(whole := _decoded(self.text(flag)), dict) else {}
        for given in self.flags:
            if given.where.startswith(f"{flag}."):
                value = _decoded(given.text)
                for key in reversed(given.where.split(".", 16)[1:]):
                    value = {key: value}
                fields = merged(fields, value)
        return fields

    def given(self, name: str) -> list[Given]:
        found = []
        for spelling in QUANTITIES[name].spellings.split():
            flag, _, field = spelling.partition(".")
            if field and (value := self.table(flag).get(field)) is not None:
                found.append(Given(spelling, value if isinstance(value, str) else json.dumps(value)))
            elif self.has(spelling):
                found.append(Given(spelling, self.text(spelling)))
            elif self.env.get(spelling):
                found.append(Given(spelling, self.env[spelling]))
        return found

    def first(self, name: str) -> Given | None:
        return next(iter(self.given(name)), None)

    def number(self, name: str) -> float:
        """0 if it is left to the engine, or out of range."""
        given = self.first(name)
        return (given.number or 0) if given and given.suits(QUANTITIES[name]) else 0

    def count(self, name: str) -> int:
        return int(self.number(name))
