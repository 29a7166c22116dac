"""`tool_prose`, in a stream: drops the two newlines that the model writes between its prose and its calls.

The template adds them itself. A client that sent them back would have four, and miss the cache from there on.
"""

import copy
import itertools

from sparkgap.gateway.apis.base import Json
from sparkgap.gateway.repairs.events import Event, EventFilter, dicts, join


def split_gap(text: str) -> tuple[str, str]:
    """Returns the prose, and up to two newlines at its end. A third belongs to the prose."""
    prose = text.removesuffix("\n").removesuffix("\n")
    return prose, text[len(prose) :]


class ChatProse(EventFilter):
    def __init__(self) -> None:
        self._held: dict[object, str] = {}  # by choice

    def events(self, events: bytes) -> bytes:
        return super().events(events) if self._held or b"\\n" in events else events

    def event(self, event: Event) -> list[Event]:
        for choice in dicts(event.data.get("choices")):
            delta = choice.get("delta") or {}
            prose, gap = split_gap(self._held.pop(choice.get("index"), "") + (delta.get("content") or ""))
            if delta.get("tool_calls"):
                gap = ""
            elif choice.get("finish_reason"):
                prose, gap = prose + gap, ""
            if gap:
                self._held[choice.get("index")] = gap
            if prose or delta.get("content"):
                choice["delta"] = delta | {"content": prose}
        return [event]


class BlockProse(EventFilter):
    """For an API whose reply is a row of numbered blocks. A text block that held only the newlines is left out."""

    index_field: str

    def __init__(self) -> None:
        self._text_index: object = None  # of the text block that is open, or whose end is held
        self._opening: list[Event] = []  # held until the block has prose
        self._closing: list[Event] = []  # held until it is known what follows
        self._gap = ""
        self._last_delta: Event | None = None
        self._left_out = 0

    def opened(self, event: Event) -> str:
        """`text` or `call` if the event opens such a block."""
        raise NotImplementedError

    def text_of(self, event: Event) -> tuple[Json, str] | None:
        """Where the event's piece of text is, if it has one."""
        raise NotImplementedError

    def drop_gap(self, event: Event) -> None:
        """Mends an event that ends a text block, if it repeats the text."""

    def event(self, event: Event) -> list[Event]:
        if not event.data or event.type == "ping":
            return [event]
        passed = []
        if self._text_index is not None and event.data.get(self.index_field) != self._text_index:
            passed = self._end_block(before_call=self.opened(event) == "call")
        if self.opened(event) == "text":
            self._text_index = event.data.get(self.index_field)
        if isinstance(index := event.data.get(self.index_field), int):
            event.data[self.index_field] = index - self._left_out
        return [*passed, *([event] if self._text_index is None else self._within_block(event))]

    def end(self) -> bytes:
        return join(self._end_block(before_call=False))

    def _within_block(self, event: Event) -> list[Event]:
        if not (slot := self.text_of(event)):
            (self._closing if self._last_delta else self._opening).append(event)
            return []
        (holder, field), self._last_delta = slot, event
        holder[field], self._gap = split_gap(self._gap + holder[field])
        if not holder[field]:
            return []
        passed, self._opening, self._closing = [*self._opening, *self._closing, event], [], []
        return passed

    def _end_block(self, *, before_call: bool) -> list[Event]:
        passed = self._opening
        if before_call and self._opening:
            passed, self._left_out = [], self._left_out + 1
        elif before_call:
            for event in self._closing:
                self.drop_gap(event)
            passed = self._closing
        else:
            if self._gap and (last := copy.deepcopy(self._last_delta)) and (slot := self.text_of(last)):
                slot[0][slot[1]] = self._gap
                passed.append(last)
            passed += self._closing
        self._text_index, self._opening, self._closing, self._gap, self._last_delta = None, [], [], "", None
        return passed


class MessagesProse(BlockProse):
    index_field = "index"

    def opened(self, event: Event) -> str:
        return {"text": "text", "tool_use": "call"}.get(event.data.get("content_block", {}).get("type"), "")

    def text_of(self, event: Event) -> tuple[Json, str] | None:
        delta = event.data.get("delta", {})
        return (delta, "text") if delta.get("type") == "text_delta" else None


class ResponsesProse(BlockProse):
    index_field = "output_index"

    def __init__(self) -> None:
        super().__init__()
        self._sent = 0

    def opened(self, event: Event) -> str:
        kind = event.data["item"].get("type") if event.type == "response.output_item.added" else ""
        return {"message": "text", "function_call": "call"}.get(kind, "")

    def text_of(self, event: Event) -> tuple[Json, str] | None:
        return (event.data, "delta") if event.type == "response.output_text.delta" else None

    def drop_gap(self, event: Event) -> None:
        _drop_gap([event.data, event.data.get("part"), *event.data.get("item", {}).get("content", [])[-1:]])

    def event(self, event: Event) -> list[Event]:
        # The last event repeats the whole reply.
        items = event.data.get("response", {}).get("output") or []
        for item, following in list(itertools.pairwise(items)):
            if (item.get("type"), following.get("type")) == ("message", "function_call"):
                _drop_gap(item["content"][-1:])
                if not any(part.get("text") for part in item["content"]):
                    items.remove(item)
        passed = super().event(event)
        for each in passed:
            if "sequence_number" in each.data:
                each.data["sequence_number"], self._sent = self._sent, self._sent + 1
        return passed


def _drop_gap(parts: list[object]) -> None:
    for part in dicts(parts):
        if isinstance(part.get("text"), str):
            part["text"] = split_gap(part["text"])[0]
