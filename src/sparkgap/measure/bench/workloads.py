"""What a benchmark measures: the three standard workloads, and the options that change one."""

import re
from collections.abc import Iterable

from sparkgap.core.errors import UsageError
from sparkgap.measure.bench.prompts import KINDS
from sparkgap.measure.results import Workload

FULL = Workload(
    kinds=KINDS,
    streams=(1, 2, 4, 8, 16),
    reply_tokens=256,
    prefill_sizes=tuple(size * 1024 for size in (4, 8, 16, 32, 64, 128, 256)),
    repeats=3,
)
QUICK = Workload(kinds=("prose",), streams=(1, 4), reply_tokens=64, prefill_sizes=(1024,), repeats=5, enough_s=30)
# Draft length shows at one stream, the stream limit at eight, and batch tokens in the prefill.
TUNING = Workload(kinds=("prose", "code"), streams=(1, 8), reply_tokens=192, prefill_sizes=(16384,), repeats=3)

COUNT = re.compile(r"(\d{1,9})([km]?)", re.IGNORECASE | re.ASCII)
UNITS = {"": 1, "k": 2**10, "m": 2**20}
MOST_STREAMS = 256
PROMPT_TOKENS = (256, 2**24)


def words(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(" ".join(texts).replace(",", " ").split()))


def count(text: str, option: str, least: int, most: int) -> int:
    """A whole number, where K is 1,024 and M is 1,048,576."""
    match = COUNT.fullmatch(text.strip())
    value = int(match[1]) * UNITS[match[2].lower()] if match else None
    if value is None or not least <= value <= most:
        raise UsageError(f"{option} cannot be '{text[:40]}'.", fix=f"give a whole number from {least} to {most}.")
    return value


def adjusted(
    base: Workload, kinds: str | None, streams: str | None, prefill: str | None, tokens: int | None, repeats: int | None
) -> Workload:
    changes: dict[str, object] = {}
    if kinds is not None:
        changes["kinds"] = chosen = tuple(_listed(kinds))
        if unknown := [kind for kind in chosen if kind not in KINDS]:
            raise UsageError(f"There is no kind of prompt called '{unknown[0]}'.", fix=f"use {', '.join(KINDS)}.")
    if streams is not None:
        changes["streams"] = tuple(sorted({count(word, "--streams", 1, MOST_STREAMS) for word in _listed(streams)}))
    if prefill is not None:
        changes["prefill_sizes"] = tuple(
            sorted({count(word, "--prefill", *PROMPT_TOKENS) for word in _listed(prefill)})
        )
    if tokens:
        changes["reply_tokens"] = tokens
    if repeats:
        changes |= {"repeats": repeats, "enough_s": None}
    workload = base.model_copy(update=changes)
    if not (workload.kinds and workload.streams) and not workload.prefill_sizes:
        raise UsageError("Nothing is left to measure.", fix="keep some decode or some prefill.")
    return workload


def _listed(text: str) -> list[str]:
    return [word for word in words([text.lower()]) if word != "none"]
