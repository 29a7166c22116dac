"""What the stages share about one request, and the filters that they put on its reply."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from sparkgap.gateway.admission import Usage
from sparkgap.gateway.apis import api_for
from sparkgap.gateway.apis.base import ApiError, Json
from sparkgap.gateway.bodies import LARGE, Bodies, Body, serialize
from sparkgap.gateway.connections import Connections
from sparkgap.gateway.route import Route
from sparkgap.gateway.routing import by_name, main_route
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

    def refusal(self, status: int, content: bytes) -> None:
        """Sees the engine's refusal, and may raise an ApiError in its place."""


@dataclass
class Shared:
    """What all requests share. The settings and the key can change while a request is open."""

    routes: Mapping[str, Route]  # by deployment
    stopped_models: set[str] = field(default_factory=set)
    settings: CommonSettings = field(default_factory=CommonSettings)  # for the address and the key
    key: str = ""
    named_keys: dict[str, tuple[str, Path]] = field(default_factory=dict)  # the valid ones that have been shown
    bodies: Bodies = field(default_factory=Bodies)
    connections: Connections = field(default_factory=Connections)


class RequestContext:
    received: Body  # as the client sent it
    upstream: Upstream
    content: Body  # what the engine is sent
    body: Json  # `content`, parsed, from `open_body` to `close_body`. A stage that changes it sets `edited`.

    def __init__(self, request: web.Request, shared: Shared) -> None:
        self.request, self.shared, self.route = request, shared, main_route(shared.routes)
        self.api, self.stream = api_for(request.path), EventStream(request)
        self.generates = request.method == "POST" and request.path.rstrip("/") == self.api.path
        self.streamed = False  # whether the client asked for a stream
        self.caller: str | None = None  # whose key it showed
        self.key_file: Path | None = None  # if that is a named key
        self.judged_by: tuple[CommonSettings, str] | None = None  # the settings and the owner's key of that moment
        self.cleanup = contextlib.AsyncExitStack()  # what a stage holds until the reply has ended
        self.on_end: list[Callable[[], None]] = []  # called last, however the request ended
        self.status = CLIENT_LEFT  # how it ended. An error inside a stream counts with its own status.
        self.began = time.monotonic()
        self.answering = False  # whether the client has any of the engine's reply
        self._has_large_turn = False
        self.begin_attempt()

    def begin_attempt(self) -> None:
        """Forgets what an earlier attempt to have the request answered has left."""
        self.attempt = contextlib.AsyncExitStack()  # what a stage holds until this attempt has ended
        self.usage = Usage(caller=self.caller)
        self.edited = False
        self.sent_at: float | None = None
        self.filters: list[ReplyFilter] = []  # The last one is the first to see the reply.
        # Makes the client's whole reply from all the filtered events, where a stage asked the engine for a stream.
        self.assemble: Callable[[bytes], bytes] | None = None
        self.first_token_s: float | None = None  # since `began`, if the engine streamed one

    @property
    def settings(self) -> CommonSettings:
        return self.shared.settings

    @property
    def key(self) -> str:
        return self.shared.key

    def named_route(self) -> Route:
        """The deployment that a report is about: the one of `?name=`, or else the main one."""
        return by_name(self.shared.routes, self.request.query.get("name"))

    @property
    def hold_s(self) -> float:
        """How long the request may wait for an engine."""
        settings = self.route.admission.settings
        return settings.stream_hold_s if self.streamed else settings.hold_s

    async def open_body(self) -> None:
        """Parses `content`. Large bodies take turns, so nothing slow may come before `close_body`."""
        if self.content.size > LARGE:
            self._has_large_turn = await self.shared.bodies.large_turn.acquire()
        self.body = self.content.parse()

    def save_body(self) -> None:
        """Makes an edited body the `content`."""
        if self.edited:
            self.content = self.attempt.enter_context(contextlib.closing(Body(self.shared.bodies, self.caller)))
            self.content.append(serialize(self.body))
            self.edited = False

    def close_body(self) -> None:
        self.body = {}
        if self._has_large_turn:
            self._has_large_turn = False
            self.shared.bodies.large_turn.release()

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        """Returns the error as a reply, or writes it as the last event of a stream that has begun."""
        if self.stream.response.prepared:
            await self.stream.write(self.api.error_event(error))
            return self.stream.response
        if self.answering:  # Part of a whole reply has gone out, and nothing can follow it.
            self.request.protocol.force_close()
            raise ConnectionResetError
        headers = {503: {"Retry-After": "10"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
        return web.json_response(self.api.error_body(error), status=error.status, headers=headers)
