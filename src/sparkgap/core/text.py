"""Reads the text that users give, and makes text safe to show."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from sparkgap.core.errors import SparkgapError

LIMIT_BYTES = 256 * 1024
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def decode(raw: bytes, errors: str = "replace") -> str:
    """Decodes UTF-8, or the UTF-16 that Windows tools write, with or without a byte order mark."""
    return raw.decode(json.detect_encoding(raw), errors)


def read_text(path: Path) -> str:
    """Reads a small file that a user wrote, and makes its line ends plain."""
    try:
        with path.open("rb") as file:
            raw = file.read(LIMIT_BYTES + 1)
        if len(raw) > LIMIT_BYTES:
            fix = "check that it is the right file."
            raise SparkgapError(f"{path} is larger than {LIMIT_BYTES // 1024} KiB.", fix=fix)
        return decode(raw, "strict").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise SparkgapError(f"{path}: {error.strerror}.", fix="name a file that you may read.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SparkgapError(f"{path}:{line}: this is not UTF-8 text.", fix="save the file as UTF-8.") from error


def printable(text: str) -> str:
    """Removes control characters, so that text from a recipe, a log or a model cannot steer the terminal."""
    return CONTROL.sub("", text)


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower()[:100], list(valid), n=1, cutoff=cutoff)), None)


def suggest(name: str, valid: Iterable[str]) -> str:
    """Returns the fix for a misspelt name: the nearest valid one, or else all of them."""
    names = sorted(valid)
    match = nearest(name, names)
    return f"did you mean `{match}`?" if match else f"use one of: {', '.join(names)}."
