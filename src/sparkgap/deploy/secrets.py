"""Takes keys, tokens, passwords and logged prompts out of what goes into a bug report."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

REMOVED = "[removed]"
SHORTEST = 6  # A shorter value would blank out ordinary words and numbers wherever they occur.
# Not `max_tokens`, `tokenizer`, `keys` or `PWD`.
NAME = (
    r"(?:(?:api|access|auth|private|secret)[-_]?(?:key|token)s?|token|secrets?|passw(?:or)?ds?|passphrase|credentials?"
    r"|authorization|signature|cookie|webhook(?:_url)?|(?<![a-z])(?:key|pass|auth|sig)|(?<=[a-z]_)(?:pwd|pat))"
    r"(?:_\d+|_base)?"
)
SECRET_NAME = re.compile(rf"{NAME}(?![a-z])", re.IGNORECASE)
SECRET_FLAG = re.compile(rf"--[\w.-]{{0,40}}?{NAME}", re.IGNORECASE)
# A list; a text in quotes, perhaps as Python shows bytes or an object; or a word, with any commas inside it.
VALUE = r"""(?:\[[^\]\n]{0,2000}\]|(?:\w{1,30}\(|b)?(?:"[^"\n]*"|'[^'\n]*')|[^\s"',]+(?:,[^\s"',]+)*)"""
PLAIN = r"""(?:none|null|true|false|auto|on|off)(?:[\s,)}"']|$)"""
URL_LOGIN = r"(://)(?:[^\s/@:]{0,200}:(?!\d+/)[^\s\"']{1,500}|[^\s/@]{1,500})(?=@)"
# What comes before a secret is the first group, and stays.
SHAPES = [
    r"()-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?:[^-]|-(?!----))*(?:-----END [A-Z ]{0,30}-----)?",
    r"(\b(?:bearer|basic) +)[\w.~+/=-]{8,}",
    r"""(\b(?:authorization|cookie): *)[^\n"']+""",
    URL_LOGIN,
    rf"""({NAME}\\?["']?(?:[ \t]{{0,40}}[=:][ \t]{{0,40}}|\t))(?!{PLAIN})\\?{VALUE}""",
    r"""(--api[-_]key +)[^\s"'-][^\s"']*(?: [^\s"'-][^\s"']{7,})*""",  # vLLM takes several.
    rf"""((?<!-)--[\w-]{{0,40}}?{NAME}(?: +|\\?["'], ?))(?!["']?--)\\?{VALUE}""",
    r"(\b)(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|nvapi-|xox[abp]-|AKIA|tskey-|pypi-|dckr_pat_)[\w-]{16,}",
    r"((?<![\w-]))eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
    # Prompts and replies, as vLLM and SGLang log them. The line may have been cut before the closing quote.
    r"""(\b(?:prompt|output|text|content|reasoning(?:_content)?)["']?[:=] ?\[?)(["'])(?:\\.|(?!\2).)*+\2?""",
    r"""(\b(?:\w{0,10}token|input|output)_ids["']?[:=] ?)\[[\d, .\[]++\]*""",
]
SHAPE_PATTERNS = [re.compile(shape, re.IGNORECASE) for shape in SHAPES]


def is_secret(name: object, value: object) -> bool:
    plain = not isinstance(value, str) or value.lower() in ("", "auto", "on", "off", "true", "false", "0", "1")
    return not plain and bool(SECRET_NAME.search(str(name)))


def named_secrets(data: Any) -> Iterator[str]:
    """Yields the values under a secret's name or after its flag, anywhere in JSON data."""
    if isinstance(data, Mapping):
        for name, value in data.items():
            default = value.get("default") if isinstance(value, Mapping) else value
            yield from [str(default)] if is_secret(name, default) else ()
            yield from named_secrets(value)
    elif isinstance(data, list):
        for value, secret in _after_flags(data):
            yield from [value] if secret else named_secrets(value)
    elif isinstance(data, str):
        yield from _inside(data)


def _inside(word: str) -> Iterator[str]:
    """Yields the secrets in `--flag=value`, `NAME=value`, a JSON argument or a URL."""
    name, _, value = word.partition("=")
    if re.fullmatch(r"[\w.-]{1,100}", name) and is_secret(name, value) and not value.startswith("{"):
        yield value
    yield from (value for name, value in re.findall(r'"([\w-]{1,100})": *"([^"]*)"', word) if is_secret(name, value))
    yield from (found[0].removeprefix("://").split(":", 1)[-1] for found in re.finditer(URL_LOGIN, word))


def _after_flags(words: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Yields each word, and whether it is a value of a secret's flag."""
    flag = ""
    for word in words:
        if not isinstance(word, str) or word.startswith("--"):
            flag = word if isinstance(word, str) and SECRET_FLAG.fullmatch(word) else ""
            yield word, False
        else:
            yield word, is_secret(flag, word) and not word.startswith("{")
            flag = flag if flag.endswith(("api-key", "api_key")) else ""  # vLLM takes several.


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
            return [REMOVED if secret else self.data(value) for value, secret in _after_flags(data)]
        return self.text(data) if isinstance(data, str) else data
