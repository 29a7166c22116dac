"""What a benchmark measures: the three standard workloads, and the options that change one."""

import re
from collections.abc import Iterable
from itertools import product

from sparkgap.core.errors import UsageError
from sparkgap.measure.bench.prompts import KINDS, MOST_REWRITE_TOKENS, REWRITE, SUBJECTS
from sparkgap.measure.results import Workload, size_label

FULL = Workload(
    kinds=tuple(SUBJECTS),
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
    base: Workload,
    *,
    kinds: str | None = None,
    streams: str | None = None,
    prefill: str | None = None,
    prompts: str | None = None,
    tokens: int | None = None,
    repeats: int | None = None,
) -> Workload:
    changes: dict[str, object] = {}
    if kinds is not None:
        changes["kinds"] = chosen = tuple(_listed(kinds, "--kinds"))
        if unknown := [kind for kind in chosen if kind not in KINDS]:
            raise UsageError(f"There is no kind of prompt called '{unknown[0]}'.", fix=f"use {', '.join(KINDS)}.")
    if streams is not None:
        changes["streams"] = _counts(streams, "--streams", 1, MOST_STREAMS)
    if prefill is not None:
        changes["prefill_sizes"] = _counts(prefill, "--prefill", *PROMPT_TOKENS)
    if prompts is not None:
        changes["prefill_prompts"] = _counts(prompts, "--prompts", 1, MOST_STREAMS)
    if tokens:
        changes["reply_tokens"] = tokens
    if repeats:
        changes |= {"repeats": repeats, "enough_s": None}
    workload = base.model_copy(update=changes)
    _check(workload)
    return workload


def _check(workload: Workload) -> None:
    if not (workload.kinds and workload.streams) and not workload.prefill_sizes:
        raise UsageError("Nothing is left to measure.", fix="keep some decode or some prefill.")
    if REWRITE in workload.kinds and workload.reply_tokens > MOST_REWRITE_TOKENS:
        cause = f"The file to rewrite is too short for replies of {workload.reply_tokens} tokens."
        raise UsageError(cause, fix=f"give --tokens {MOST_REWRITE_TOKENS} or fewer.")
    if not workload.prefill_prompts:
        raise UsageError("--prompts cannot be none.", fix="give a number, or skip prefill with --prefill none.")
    if workload.prefill_prompts != (1,) and not workload.prefill_sizes:
        raise UsageError("--prompts has no prefill to split.", fix="give --prefill a length, or leave --prompts out.")
    for size, prompts in product(workload.prefill_sizes, workload.prefill_prompts):
        if size < prompts * PROMPT_TOKENS[0]:
            cause = f"A prefill of {size_label(size, prompts)} leaves each under {PROMPT_TOKENS[0]} tokens."
            raise UsageError(cause, fix="give fewer --prompts, or a longer --prefill.")


def _counts(text: str, option: str, least: int, most: int) -> tuple[int, ...]:
    return tuple(sorted({count(word, option, least, most) for word in _listed(text, option)}))


def _listed(text: str, option: str) -> list[str]:
    if not (given := words([text.lower()])):
        raise UsageError(f"{option} is empty.", fix="give it a value, or leave it out.")
    return [word for word in given if word != "none"]
