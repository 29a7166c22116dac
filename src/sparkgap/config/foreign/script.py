"""Splits a recipe's `command`, which is a bash script, into statements of words. Nothing is run or expanded."""

import re

from sparkgap.config.foreign.template import mark

# Stands in a word wherever only a shell could say what is meant.
NEEDS_SHELL = mark("")
PART = re.compile(
    r"""(?P<continued>\\[ \t]*(?:\n|\Z))
    | (?P<gap>[^\S\n]+)
    | (?P<end>[\n;]|&&)
    | '(?P<single>[^']*)'
    | "(?P<double>(?:\\.|[^"\\])*)"
    | \\(?P<escaped>.)
    | (?P<operator>[|&<>()`])
    | (?P<plain>[^\s'"\\;|&<>()`]+)""",
    re.VERBOSE | re.DOTALL,
)
COMMENT = re.compile(r"#[^\n]*")
# sparkrun gives every container this variable.
NODE_IP = r"\$(?:NODE_IP\b|\{NODE_IP\})"
IN_DOUBLE_QUOTES = re.compile(rf"""\\([$`"\\\n])|({NODE_IP})|`|\$(?=[\w{{(@*#?$!\0-])""")


def statements(script: str) -> list[list[str]]:
    """Raises ValueError if a quote is left open."""
    found: list[list[list[str]]] = [[]]
    position, in_word = 0, False
    while position < len(script):
        if not in_word and (comment := COMMENT.match(script, position)):
            position = comment.end()
            continue
        if not (part := PART.match(script, position)):
            raise ValueError(f"a {script[position]} is never closed")
        position, kind = part.end(), str(part.lastgroup)
        if kind in ("gap", "end"):
            in_word = False
            found += [[]] * (kind == "end")
        elif kind != "continued":
            found[-1] += [[]] * (not in_word)
            found[-1][-1].append(_meaning(kind, part[kind]))
            in_word = True
    return [["".join(word) for word in words] for words in found if words]


def _meaning(kind: str, text: str) -> str:
    if kind == "operator":
        return NEEDS_SHELL + text
    if kind == "plain":
        return re.sub(rf"({NODE_IP})|\$", lambda found: mark("address") if found[1] else f"{NEEDS_SHELL}$", text)
    return IN_DOUBLE_QUOTES.sub(_in_double_quotes, text) if kind == "double" else text


def _in_double_quotes(found: re.Match[str]) -> str:
    if found[1]:
        return found[1].strip("\n")
    return mark("address") if found[2] else NEEDS_SHELL + found[0]
