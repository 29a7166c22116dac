"""Reads the text that users give, and makes text safe to show them."""

import codecs
import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from sparkgap.core.errors import SparkgapError

LIMIT_BYTES = 256 * 1024


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower()[:100], list(valid), n=1, cutoff=cutoff)), None)


def suggest(name: str, valid: Iterable[str]) -> str:
    names = sorted(valid)
    match = nearest(name, names)
    return f"did you mean `{match}`?" if match else f"use one of: {', '.join(names)}."


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(LIMIT_BYTES + 1)
    except OSError as error:
        raise SparkgapError(f"{path}: {error.strerror}.", fix="name a file that you may read.") from error
    if len(raw) > LIMIT_BYTES:
        raise SparkgapError(f"{path} is larger than {LIMIT_BYTES // 1024} KiB.", fix="check that it is the right file.")
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SparkgapError(f"{path}:{line}: this is not UTF-8 text.", fix="save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a recipe, a log or a model cannot steer the terminal."""
    return CONTROL.sub("", text)
