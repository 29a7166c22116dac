"""Takes keys, tokens and passwords out of what goes into a bug report."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

REMOVED = "[removed]"
SHORTEST = 6  # A shorter value would blank out ordinary words and numbers wherever they occur.
# Not `max_tokens`, `tokenizer` or `keys`.
NAME = (
    r"(?:api[-_]?keys?|(?<![a-z])key|token|secret|passw(?:or)?d|passphrase|(?<![a-z])pass|credentials?|(?<![a-z])auth)"
)
SECRET_NAME = re.compile(rf"{NAME}(?![a-z])", re.IGNORECASE)
VALUE = r"""(?:\[[^\]\n]{0,2000}\]|"[^"\n]*"|'[^'\n]*'|[^\s"',;&]+)"""
# What comes before a secret is the first group, and stays.
SHAPES = [
    r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,30}-----)?",
    r"(\b(?:bearer|basic) +)[\w.~+/=-]{8,}",
    r"(://)[^\s/@]{1,500}(?=@)",
    rf"""({NAME}\\?["']?(?: ?= ?|: ?))(?!(?:none|null|true|false|auto|on|off)\b)\\?{VALUE}""",
    rf"(--[\w-]{{0,40}}?{NAME} +)(?!-){VALUE}",
    r"(\b)(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|nvapi-|xox[abp]-|AKIA)[\w-]{16,}",
]
SHAPE_PATTERNS = [re.compile(shape, re.IGNORECASE) for shape in SHAPES]


def is_secret(name: object, value: object) -> bool:
    plain = not isinstance(value, str) or value.lower() in ("", "auto", "on", "off", "true", "false", "0", "1")
    return not plain and bool(SECRET_NAME.search(str(name)))


def named_secrets(data: Any) -> Iterator[str]:
    """The values under a secret's name or after its flag, anywhere in JSON data."""
    if isinstance(data, Mapping):
        for name, value in data.items():
            default = value.get("default") if isinstance(value, Mapping) else value
            yield from [str(default)] if is_secret(name, default) else ()
            yield from named_secrets(value)
    elif isinstance(data, list):
        for before, value in zip(["", *data], data, strict=False):
            yield from [value] if _follows_flag(before, value) else named_secrets(value)


def _follows_flag(before: object, value: object) -> bool:
    is_flag = isinstance(before, str) and re.fullmatch(rf"--[\w.-]{{0,40}}?{NAME}", before, re.IGNORECASE)
    return bool(is_flag) and is_secret(before, value) and not str(value).startswith(("--", "{"))


class Scrubber:
    """Removes the secrets that it is told of, wherever they occur, and whatever has the shape of one."""

    def __init__(self, known: Iterable[str]) -> None:
        parts = {part.strip() for secret in known for part in secret.splitlines()}
        self._known = sorted((part for part in parts if len(part) >= SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REMOVED)
        for pattern in SHAPE_PATTERNS:
            text = pattern.sub(rf"\1{REMOVED}", text)
        return text

    def data(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: REMOVED if is_secret(name, value) else self.data(value) for name, value in data.items()}
        if isinstance(data, list):
            pairs = zip(["", *data], data, strict=False)
            return [REMOVED if _follows_flag(before, value) else self.data(value) for before, value in pairs]
        return self.text(data) if isinstance(data, str) else data
