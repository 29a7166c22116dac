"""`context_error`: gives the refusal of an over-long prompt the status, code and words that make agents compact."""

import re

from sparkgap.gateway.apis.base import ApiError, Json, parse
from sparkgap.gateway.context import ReplyFilter
from sparkgap.gateway.repairs.events import error_in, split_events

TOO_LONG = re.compile(r"maximum context length|exceeds the context window")


class ContextError(ReplyFilter):
    def events(self, events: bytes) -> bytes:
        """The engine opens a stream before it refuses. `forward` holds that opening back, so 400 is still possible."""
        if b'"error"' in events:
            for event in split_events(events):
                _raise_if_too_long(event.data)
        return events

    def refusal(self, status: int, content: bytes) -> None:
        _raise_if_too_long(parse(content))


def _raise_if_too_long(data: Json) -> None:
    if (error := error_in(data)) and TOO_LONG.search(error.message):
        raise ApiError(400, "context_length_exceeded", f"prompt is too long: {error.message}")
