"""Server-sent events, from bytes split anywhere."""

import re

LINE_END = re.compile(rb"\r\n|\r|\n")


class EventParser:
    """Gives each event's data. Comments, which serve as keep-alives, and event names are dropped."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        *ended, unfinished = LINE_END.split(rest)
        events = []
        for piece in ended:
            line = (bytes(self._partial) + piece).removeprefix(b"\xef\xbb\xbf")
            self._partial.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data = []
        self._partial += unfinished
        return events
