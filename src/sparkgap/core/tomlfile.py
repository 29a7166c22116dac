"""Reads the TOML files that users write, and points at the line that is wrong."""

import itertools
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from sparkgap.core.errors import SparkgapError
from sparkgap.core.store import Format
from sparkgap.core.text import read_text, suggest
from sparkgap.core.value import Value

# What comes along when text is pasted from a page.
PASTED = {
    "[\u2018\u2019\u201c\u201d]": "use straight quotes.",
    "[\u00a0\u2000-\u200b\u3000]": "that line has a special space, which looks like a plain one; type it again.",
    "^```": "remove the Markdown fence.",
}
# tomllib's time grows with the square of a key's length, so a long one is refused first, outside texts and comments.
MOST_KEY_PARTS = 20
MOST_DIGITS = 1000  # Python cannot print a much longer number.
LOCATE_BYTES = 2**19  # how much text `locate` may parse again for one key
KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"?+|'[^'\n]*+'?+)"""
LONG_TEXT = r"""\"{3}(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}"""
TOKEN = re.compile(rf"#.*|{LONG_TEXT}|{KEY_PART}(?P<too_deep>(?:[ \t]*+\.[ \t]*+{KEY_PART}){{{MOST_KEY_PARTS}}})?")
KeyPath = Sequence[str | int]
V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class TomlFile:
    path: Path
    text: str
    data: dict[str, Any]

    @classmethod
    def read(cls, path: Path, kind: Format[V]) -> "TomlFile":
        text = read_text(path)
        _refuse_huge_tokens(path, text)
        try:
            file = cls(path, text, tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            raise _syntax_error(path, text, error) from error
        is_current = file.data.get("format") == kind.version  # `locate` parses the file again, so it is spared.
        kind.migrate(file.data, path if is_current else file.locate(["format"]))
        return file

    def validate(self, kind: type[V]) -> V:
        try:
            return kind.model_validate(self.data)
        except ValidationError as error:
            # A misspelt key is also a missing one, and the spelling is the cause.
            problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        keys = _as_written(self.data, problem["loc"])
        name = ".".join(str(key) for key in keys if isinstance(key, str))
        if problem["type"] == "extra_forbidden":
            raise self.error(keys, f"unknown key `{name}`.", suggest(str(keys[-1]), _fields_beside(kind, keys)))
        if problem["type"] == "missing":
            raise self.error(keys, f"`{problem['loc'][-1]}` is missing.", "add it; docs/recipes.md lists the keys.")
        advice = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
        shown = "" if isinstance(problem["input"], dict | list) else f" {str(problem['input'])[:80]!r}"
        raise self.error(keys, f"`{name}` has the wrong value{shown}.", f"{advice}.")

    def error(self, keys: KeyPath, cause: str, fix: str) -> SparkgapError:
        return SparkgapError(f"{self.locate(keys)}: {cause}", fix=fix)

    def locate(self, keys: KeyPath) -> str:
        """Returns `file:line` of a key or list item: the first place where changing a word changes that value."""
        value = _lookup(self.data, keys)
        if not keys or value is None:
            return f"{self.path}:1"
        word = keys[-1] if isinstance(keys[-1], str) else max(re.findall(r"\w+", str(value)), key=len, default="")
        tries = min(100, LOCATE_BYTES // (len(self.text) + 1)) if word else 0
        for match in itertools.islice(re.finditer(re.escape(word), self.text), tries):
            try:
                changed = tomllib.loads(f"{self.text[: match.end()]}0{self.text[match.end() :]}")
            except ValueError:
                continue
            if repr(_lookup(changed, keys)) != repr(value):
                line = self.text.count("\n", 0, match.start()) + 1
                return f"{self.path}:{line}"
        return self.locate(keys[:-1])


def _refuse_huge_tokens(path: Path, text: str) -> None:
    for token in TOKEN.finditer(text):
        if token["too_deep"] or (token[0][0].isdigit() and len(token[0]) > MOST_DIGITS):
            line = text.count("\n", 0, token.start()) + 1
            what = f"key has over {MOST_KEY_PARTS} parts" if token["too_deep"] else "number is far too long"
            raise SparkgapError(f"{path}:{line}: this {what}.", fix="if it is meant as text, put it in quotes.")


def _syntax_error(path: Path, text: str, error: Exception) -> SparkgapError:
    lines = text.removesuffix("\n").split("\n")
    number = min(int(found[1]), len(lines)) if (found := re.search(r"at line (\d+)", str(error))) else len(lines)
    fix = next((fix for sign, fix in PASTED.items() if re.search(sign, lines[number - 1])), None)
    cause = f"{path}:{number}: this is not valid TOML: {error}."
    return SparkgapError(cause, fix=fix or "correct that line; text needs quotes, and lists commas.")


def _lookup(data: Any, keys: KeyPath) -> Any:
    try:
        for key in keys:
            data = data[key]
    except (LookupError, TypeError):
        return None
    return data


def _as_written(data: dict[str, Any], location: KeyPath) -> KeyPath:
    """Returns the part of pydantic's error location that is in the file; the rest names types."""
    return max((location[:n] for n in range(len(location) + 1) if _lookup(data, location[:n]) is not None), key=len)


def _fields_beside(kind: type[Value], keys: KeyPath) -> Iterable[str]:
    steps = iter(keys[:-1])
    for key in steps:
        kind = kind.model_fields[str(key)].annotation  # type: ignore[assignment]
        if members := get_args(kind):  # a table or list of values
            kind = members[-1]
            next(steps, None)
    return kind.model_fields
