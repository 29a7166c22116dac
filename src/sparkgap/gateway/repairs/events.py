"""A stream's events as JSON, for the repairs that change a reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparkgap.gateway.apis.base import ApiError, Json, encode, parse
from sparkgap.gateway.context import ReplyFilter

EVENT = re.compile(rb".+?(?:\r?\n\r?\n|\Z)", re.DOTALL)
DATA = re.compile(rb"^data: ?(\{[^\r\n]*)", re.MULTILINE)


@dataclass
class Event:
    before: bytes  # its name, and `data:`
    data: Json  # empty for a comment or `[DONE]`, which lie whole in `before`
    after: bytes

    def __bytes__(self) -> bytes:
        return self.before + encode(self.data) + self.after if self.data else self.before

    @property
    def type(self) -> str:
        return str(self.data.get("type", ""))


def split_events(events: bytes) -> Iterator[Event]:
    for event in EVENT.findall(events):
        if (line := DATA.search(event)) and (data := parse(line[1])):
            yield Event(event[: line.start(1)], data, event[line.end() :])
        else:
            yield Event(event, {}, b"")


class EventFilter(ReplyFilter):
    """A filter that takes one parsed event at a time."""

    def event(self, event: Event) -> list[Event]:
        """Returns the events to pass on in its place."""
        raise NotImplementedError

    def events(self, events: bytes) -> bytes:
        return join([passed for event in split_events(events) for passed in self.event(event)])


def join(events: list[Event]) -> bytes:
    return b"".join(map(bytes, events))


def dicts(value: Any) -> list[Json]:
    """The objects in a list. Anything else gives none, and is left for its reader to refuse."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def error_in(data: Json) -> ApiError | None:
    """The error that an event or a refusal of any of the APIs holds."""
    match data:
        case {"error": dict(error)} | {"response": {"error": dict(error)}}:
            pass
        case {"type": "error"}:
            error = data
        case _:
            return None
    code = error.get("code") if isinstance(error.get("code"), str) else None
    refused = "invalid_request_error" in (error.get("type"), code) or code in (
        "context_length_exceeded",
        "invalid_prompt",
    )
    return ApiError(400 if refused else 500, code or "engine_error", str(error.get("message", "The engine failed.")))
