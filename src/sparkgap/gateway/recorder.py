"""Puts each ended request, and the nodes' memory, into the request log."""

import asyncio
import re
import time
from collections.abc import Mapping
from functools import partial

from sparkgap.core.text import printable
from sparkgap.gateway.context import CLIENT_LEFT, RequestContext
from sparkgap.gateway.counting import Tally
from sparkgap.gateway.route import Route
from sparkgap.state.log_writer import LogWriter
from sparkgap.state.request_log import LoggedRequest, RequestLog, add_memory, add_request

MEMORY_EVERY_S = 2
LONGEST_ROUTE = 64
ERROR_EVENT = re.compile(rb'^data: ?\{ ?"(?:error": ?[{"]|type": ?"error")|^event: ?(?:error|response\.failed)', re.M)
CLIENTS_FAULT = re.compile(rb'invalid_request_error|context_length_exceeded|"code": ?4\d\d')


class Recorder:
    def __init__(self, log: RequestLog, routes: Mapping[str, Route]) -> None:
        self._writer, self._routes = LogWriter(log), routes
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if not self._timer:
            self._writer.start()
            self._note_memory()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            await asyncio.to_thread(self._writer.close)

    def note(self, context: RequestContext) -> None:
        """Logs a request for the model's work. One with no valid key is left out, or anyone could flush the log."""
        request = context.request
        is_work = (
            request.method == "POST" and request.path.startswith("/v1/") and request.path != context.api.count_path
        )
        if not (is_work and context.caller):
            return
        tally = next((each for each in context.filters if isinstance(each, Tally)), None)
        status = _status(context, tally.last_events if tally else b"")
        completion_tokens = tally.completion_tokens if tally else None
        if tally and tally.chunks and (status != 200 or completion_tokens is None):
            completion_tokens = max(completion_tokens or 0, tally.chunks)  # The engine counts at a stream's end.
        logged = LoggedRequest(
            time=round(time.time() - (time.monotonic() - context.began), 3),
            key=context.caller,
            model=printable(tally.model if tally else context.route.served_name),
            route=printable(request.path.rstrip("/")[:LONGEST_ROUTE]).replace("\n", ""),
            status=status,
            prompt_tokens=tally.prompt_tokens if tally else None,
            cached_tokens=tally.cached_tokens if tally else None,
            completion_tokens=completion_tokens,
            first_token_s=context.first_token_s and round(context.first_token_s, 4),
        )
        ratios = tally.ratios() if tally and status == 200 else {}
        self._writer.submit(partial(add_request, request=logged, deployment=context.route.name, ratios=ratios))

    def _note_memory(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(MEMORY_EVERY_S, self._note_memory)
        for name, route in self._routes.items():
            ranks = route.status().ranks
            if available := {it.rank: it.memory.available_bytes for it in ranks if it.memory and it.reachable}:
                self._writer.submit(partial(add_memory, moment=time.time(), deployment=name, available_bytes=available))


def _status(context: RequestContext, last_events: bytes) -> int:
    """Returns how a request ended, which for a stream is not what its headers said."""
    if context.status not in (200, CLIENT_LEFT):
        return context.status
    if ERROR_EVENT.search(last_events):
        return 400 if CLIENTS_FAULT.search(last_events) else 500
    # Clients hang up on the last event, before the engine has closed the stream.
    return 200 if context.api.end_sign.search(last_events) else context.status
