"""What the stages share about one request, and the filters that they put on its reply."""

import contextlib
import time
from collections.abc import Callable, Mapping

from aiohttp import web

from sparkgap.gateway.admission import Usage
from sparkgap.gateway.apis import api_for
from sparkgap.gateway.apis.base import ApiError, Json
from sparkgap.gateway.route import Route
from sparkgap.gateway.stream import EventStream
from sparkgap.gateway.upstream import Upstream
from sparkgap.recipes.common import CommonSettings

CLIENT_LEFT = 499  # nginx's status for it


class ReplyFilter:
    """Changes, holds back or counts a successful reply: a stream by `events` and `end`, any other by `whole`."""

    def events(self, events: bytes) -> bytes:
        """Takes one or more whole events, and returns the whole events to pass on, if any."""
        return events

    def end(self) -> bytes:
        """Returns the events that it still holds when the stream has ended."""
        return b""

    def whole(self, content: bytes) -> bytes:
        """Takes the body of a reply that was not streamed, and returns the body to pass on."""
        return content


class RequestContext:
    # The `route` stage sets these.
    route: Route
    upstream: Upstream
    content: bytes  # what the engine is sent
    body: Json  # `content`, parsed. A stage that changes it sets `edited`.
    streamed: bool  # whether the client asked for a stream

    def __init__(self, request: web.Request, settings: CommonSettings, key: str, routes: Mapping[str, Route]) -> None:
        self.request, self.settings, self.key, self.routes = request, settings, key, routes
        self.api, self.stream = api_for(request.path), EventStream(request)
        self.generates = request.method == "POST" and request.path.rstrip("/") == self.api.path
        self.caller: str | None = None  # whose key it showed
        self.usage = Usage()
        self.edited = False
        self.filters: list[ReplyFilter] = []  # The last one is the first to see the reply.
        # Makes the client's whole reply from all the filtered events, where a stage asked the engine for a stream.
        self.assemble: Callable[[bytes], bytes] | None = None
        self.cleanup = contextlib.AsyncExitStack()  # what a stage holds until the reply has ended
        self.on_end: list[Callable[[], None]] = []  # called last, however the request ended
        self.status = CLIENT_LEFT  # how it ended. An error inside a stream counts with its own status.
        self.began = time.monotonic()
        self.first_token_s: float | None = None  # since `began`, if the engine streamed one

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        """Returns the error as a reply, or writes it as the last event of a stream that has begun."""
        if self.stream.response.prepared:
            await self.stream.write(self.api.error_event(error))
            return self.stream.response
        headers = {503: {"Retry-After": "10"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
        return web.json_response(self.api.error_body(error), status=error.status, headers=headers)
