"""Turns a recipe's text into an engine's arguments. No shell is involved, so nothing is split or expanded."""

import json
import re
from collections.abc import Mapping

from sparkgap.recipes.setting import Scalar
from sparkgap.recipes.words import render

PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")
RESERVED_NAMES = ("engine_host", "engine_port", "rank", "nodes", "head", "model")
# A recipe's own setting, input or step goes before any of the others.
BUILT_IN_NAMES = (*RESERVED_NAMES, "address", "rails", "decode_rows", "graph_sizes", "kv_folder")

# Not `{rank}`, `[::1]`, a Jinja template or a shell block.
JSON_START = re.compile(r"""\{\s*(["'\u201c}]|\w+\s*:|$)|\[\s*[\[\]{"\d]""")
FLAG_WITH_VALUE = re.compile(r"--?[\w.-]+=")
STRING_OR_PLACEHOLDER = re.compile(rf'"(?:\\.|[^"\\])*"|{PLACEHOLDER.pattern}', re.DOTALL)


def fill(template: str, values: Mapping[str, Scalar]) -> str:
    """Replaces each placeholder with its value. Braces in a value stay as they are."""
    return PLACEHOLDER.sub(lambda match: render(values[match[1]]), template)


def fill_argument(template: str, values: Mapping[str, Scalar]) -> str:
    """Fills an argument so that JSON stays JSON whatever a value holds. Raises ValueError if it does not parse."""
    flag = match[0] if (match := FLAG_WITH_VALUE.match(template)) else ""
    text = _without_shell_quotes(template.removeprefix(flag))
    if JSON_START.match(text.lstrip()):
        escaped = {name: json.dumps(render(value), ensure_ascii=False)[1:-1] for name, value in values.items()}
        text = STRING_OR_PLACEHOLDER.sub(lambda part: fill(part[0], values if part[1] else escaped), text)
    else:
        text = fill(text, values)
    if JSON_START.match(text.lstrip()):
        _require_json(text.strip())
    return flag + text


def _without_shell_quotes(text: str) -> str:
    """Removes the single quotes around JSON, which recipes have if their launcher goes through a shell."""
    bare = text.strip()
    return bare[1:-1] if bare[:1] == bare[-1:] == "'" and JSON_START.match(bare[1:-1].lstrip()) else text


def _require_json(text: str) -> None:
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at character {error.pos + 1}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    # Words after a whole value make a sentence that begins with JSON; punctuation makes a mistake.
    if text[end:] and not re.match(r"\s+[^\s\]},:]", text[end:]):
        raise ValueError(f"Extra data at character {end + 1}")
