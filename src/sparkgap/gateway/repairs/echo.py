"""`control_tokens`, in a reply: takes the marks out again, so that an edit which quotes a file still matches it."""

import json
import re
from collections.abc import Collection, Hashable
from typing import Any

from sparkgap.gateway.apis.base import Json, encode, parse
from sparkgap.gateway.repairs.control_tokens import MARK
from sparkgap.gateway.repairs.events import Event, EventFilter, dicts

JSON_FIELDS = ("arguments", "partial_json")  # They hold JSON as text, where a character may be an escape.
CUT_ESCAPE = r"(?P<cut>\\(?:u[0-9a-fA-F]{0,3})?\Z)"
JSON_UNIT = re.compile(rf"{CUT_ESCAPE}|(?P<escape>\\u[0-9a-fA-F]{{4}})|\\.|{MARK}|[^\\{MARK}]+", re.DOTALL)
TEXT_UNIT = re.compile(f"{MARK}|[^{MARK}]+")


class Unmarker:
    """Removes the marks from one text, which may arrive in pieces that are cut anywhere."""

    def __init__(self, first_characters: Collection[str], *, is_json: bool) -> None:
        self._first_characters, self._unit = first_characters, JSON_UNIT if is_json else TEXT_UNIT
        self._previous = ""  # the last character so far
        self.held = ""  # the start of an escape

    def feed(self, piece: str) -> str:
        text, self.held, kept = self.held + piece, "", []
        for unit in self._unit.finditer(text):
            if unit.lastgroup == "cut":
                self.held = unit[0]
                break
            character = json.loads(f'"{unit[0]}"') if unit.lastgroup == "escape" else unit[0][-1]
            if character != MARK or self._previous not in self._first_characters:
                kept.append(unit[0])
            self._previous = character
        return "".join(kept)


class Echo(EventFilter):
    def __init__(self, first_characters: Collection[str]) -> None:
        self._first_characters = first_characters
        self._texts: dict[Hashable, Unmarker] = {}

    def event(self, event: Event) -> list[Event]:
        # A piece of a longer text needs what came before it. All else is whole.
        deltas = [(name, holder, field, holder[field]) for name, holder, field in _deltas(event.data)]
        for _, holder, field, _ in deltas:
            holder[field] = None
        event.data = self._unmark(event.data)
        for name, holder, field, piece in deltas:
            if name not in self._texts:
                is_json = field in JSON_FIELDS or event.type == "response.function_call_arguments.delta"
                self._texts[name] = Unmarker(self._first_characters, is_json=is_json)
            holder[field] = self._texts[name].feed(piece)
        return [event]

    def whole(self, content: bytes) -> bytes:
        return encode(self._unmark(reply)) if (reply := parse(content)) else content

    def _unmark(self, value: Any, field: str = "") -> Any:
        """Changes lists and dicts in place."""
        if isinstance(value, str) and (MARK in value or field in JSON_FIELDS):
            unmarker = Unmarker(self._first_characters, is_json=field in JSON_FIELDS)
            return unmarker.feed(value) + unmarker.held
        if isinstance(value, list):
            value[:] = map(self._unmark, value)
        elif isinstance(value, dict):
            items = [(self._unmark(key), self._unmark(each, key)) for key, each in value.items()]
            value.clear()
            value.update(items)
        return value


def _deltas(data: Json) -> list[tuple[Hashable, Json, str]]:
    """The pieces of longer texts in an event: which text each belongs to, and where in the event it is."""
    found: list[tuple[Hashable, Json, str]] = []
    match data:
        case {"type": "content_block_delta", "delta": dict(delta)}:
            found += [(data.get("index"), delta, field) for field in ("text", "thinking", "partial_json")]
        case {"type": str(kind), "delta": str()}:
            found.append(((kind, data.get("output_index"), data.get("content_index")), data, "delta"))
    for choice in dicts(data.get("choices")):
        delta, index = choice.get("delta") or {}, choice.get("index")
        found += [((index, field), delta, field) for field in ("content", "reasoning", "reasoning_content")]
        for call in dicts(delta.get("tool_calls")):
            found.append(((index, call.get("index")), call.get("function") or {}, "arguments"))
    return [(name, holder, field) for name, holder, field in found if isinstance(holder.get(field), str)]
