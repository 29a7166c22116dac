"""`control_tokens`, in a request: breaks each spelling of a control token, so that the engine reads it as text.

An invisible mark goes after the spelling's first character. `echo.py` takes it out of the reply.
"""

import itertools
import json
import mmap
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.apis.base import Json

MARK = "\N{WORD JOINER}"
ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(\[(?:[^\]"]++|"(?:[^"\\]++|\\.)*+")*+\]?)')
# These never enter the prompt, and must match what the engine itself has or writes.
OUTSIDE_THE_PROMPT = ("model", "stop", "stop_sequences")
# The engine joins the texts of such a list with nothing between them, and likewise its thoughts.
LISTS_OF_PARTS = ("content", "system", "output")
ESCAPES = {letter: json.loads(f'"\\{letter}"') for letter in '"\\/bfnrt'}

Slot = tuple[Any, Any]  # a dict or a list, and where in it a text is


def read_added_tokens(path: Path) -> list[str]:
    """The added tokens of a tokenizer.json. The vocabulary beside them is not parsed: that would take 50 MB."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            listed = found[1] if (found := ADDED_TOKENS.search(content)) else b"[]"
            del found  # The file cannot be closed while a match points into it.
        return [token["content"] for token in json.loads(listed)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"The repair `control_tokens` cannot read the model's tokens from {path}."
        fix = "give the model its tokenizer.json, or leave that repair out of the recipe's `repairs`."
        raise SparkgapError(cause, detail=str(error), fix=fix) from error


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        # One character cannot be broken, and some vocabularies add runs of white space, which control nothing.
        spellings = sorted({token for token in tokens if len(token.strip()) > 1})
        # One pattern for each first character, since `re` finds a single character much faster than a set of them.
        # A mark that the client itself put there gets a second one, so that its text too comes back as it was sent.
        self._patterns = {
            first: re.compile(f"{re.escape(first)}(?={MARK}|{_any_of([token[1:] for token in group])})")
            for first, group in itertools.groupby(spellings, key=lambda token: token[0])
        }
        self.first_characters = frozenset(self._patterns)
        # The usual escapes, such as that of a line end, stand for characters that few spellings have.
        letters = "".join(letter for letter, meant in ESCAPES.items() if any(meant in token for token in spellings))
        self._hiding_escape = re.compile(rf"\\[u{re.escape(letters)}]")

    def mark_request(self, body: Json) -> bool:
        """Marks every key and text of a request, in place. Returns whether there was anything to mark."""
        kept = {name: body[name] for name in OUTSIDE_THE_PROMPT if name in body}
        body.update(dict.fromkeys(kept))
        marked = self._mark_all(body)
        body.update(kept)
        return marked

    def _mark_all(self, root: Json | list[Any]) -> bool:
        marked, pending = False, [root]
        joined: list[tuple[list[Slot], list[str]]] = []
        plain: set[str] = set()  # Most keys and texts of a conversation, such as its roles, come again and again.
        while pending:
            holder: Any = pending.pop()
            if (is_dict := type(holder) is dict) and not plain.issuperset(holder):
                marked |= self._mark_keys(holder, plain)
            for key, value in holder.items() if is_dict else enumerate(holder):
                if (kind := type(value)) is str:
                    if key != "arguments" and value in plain:
                        continue
                    text = self._mark_arguments(value) if key == "arguments" else self._mark(value)
                    if text != value:
                        holder[key], marked = text, True
                    elif key != "arguments":
                        plain.add(value)
                elif kind is dict or kind is list:
                    pending.append(value)
                    if kind is list and len(value) > 1 and key in LISTS_OF_PARTS:
                        joined += [(run, [part[field] for part, field in run]) for run in _runs(value)]
        # Texts that the engine joins are marked once more, as one text and from what the client sent.
        for run, texts in joined:
            marked |= self._mark_joined(run, texts)
        return marked

    def _mark(self, text: str) -> str:
        for first, pattern in self._patterns.items():
            if first in text and pattern.search(text):
                text = pattern.sub(first.replace("\\", r"\\") + MARK, text)
        return text

    def _mark_keys(self, holder: Json, plain: set[str]) -> bool:
        if self._mark(keys := "".join(holder)) == keys:
            plain.update(holder)
            return False
        before = dict(holder)
        holder.clear()
        holder.update({self._mark(key): value for key, value in before.items()})
        return holder.keys() != before.keys()

    def _mark_arguments(self, text: str) -> str:
        """A call's arguments are JSON in a string, where an escape hides a spelling until the engine parses it."""
        if self._hiding_escape.search(text):
            try:
                if self._mark_all(parsed := [json.loads(text)]):
                    return json.dumps(parsed[0], ensure_ascii=False)
            except (ValueError, RecursionError):
                pass  # The engine too takes it as plain text.
        return self._mark(text)

    def _mark_joined(self, run: list[Slot], texts: list[str]) -> bool:
        whole = "".join(texts)
        patterns = (pattern for first, pattern in self._patterns.items() if first in whole)
        places = sorted((found.end() for pattern in patterns for found in pattern.finditer(whole)), reverse=True)
        if not places:
            return False
        start = 0
        for (part, field), text in zip(run, texts, strict=True):
            cuts, end = [start], start + len(text)
            while places and places[-1] <= end:
                cuts.append(places.pop())
            part[field], start = MARK.join(whole[a:b] for a, b in itertools.pairwise([*cuts, end])), end
        return True


def _runs(parts: list[Any]) -> list[list[Slot]]:
    """Where the texts are that the engine joins. Other parts do not separate them: it may move or drop those."""
    texts: list[Slot] = []
    thoughts: list[Slot] = []
    for index, part in enumerate(parts):
        if type(part) is str:
            texts.append((parts, index))
        elif type(part) is dict:
            if type(part.get(field := "refusal" if part.get("type") == "refusal" else "text")) is str:
                texts.append((part, field))
            if type(part.get("thinking")) is str:
                thoughts.append((part, "thinking"))
    return [run for run in (texts, thoughts) if len(run) > 1]


def _any_of(endings: list[str]) -> str:
    """A pattern for any of these sorted texts, as a tree: a flat list would try a thousand at every `<`."""
    if "" in endings:
        return ""
    branches = [
        re.escape(first) + _any_of([ending[1:] for ending in group])
        for first, group in itertools.groupby(endings, key=lambda ending: ending[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
