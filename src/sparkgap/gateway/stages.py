"""A request's way to the engine and back: the stages of `STAGES`, at the end of this file, in that order."""

import asyncio
import contextlib
import hmac
import re
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import ClientResponse, ServerDisconnectedError, web

from sparkgap.gateway.admission import Usage
from sparkgap.gateway.apis import api_for
from sparkgap.gateway.apis.base import ApiError, Json, encode, parse
from sparkgap.gateway.rewrite import rewrite_events, rewrite_reply
from sparkgap.gateway.route import DEFAULT_ROUTE, Route
from sparkgap.gateway.stream import EventStream, whole_events
from sparkgap.gateway.upstream import Upstream
from sparkgap.recipes.common import CommonSettings, is_loopback

BODY_LIMIT = 128 * 2**20
LONGEST_SILENT_REPLY = 4096  # tokens
# Not the engine's other routes, which can put it to sleep or load weights.
PASSED_PATHS = re.compile(r"/v1/.*|/tokenize|/detokenize|/version")
# The headers of one hop, those that a rewritten body outdates, and the client's secrets.
WITHHELD = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "date"}
WITHHELD |= {"server", "content-length", "content-encoding", "accept-encoding", "access-control-allow-origin"}
WITHHELD |= {"authorization", "proxy-authorization", "x-api-key", "cookie"}
PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)')


class RequestContext:
    """What the stages share about one request."""

    # The `route` stage sets these.
    route: Route
    upstream: Upstream
    content: bytes  # what the engine is sent
    body: Json
    streamed: bool

    def __init__(self, request: web.Request, settings: CommonSettings, key: str, routes: Mapping[str, Route]) -> None:
        self.request, self.settings, self.key, self.routes = request, settings, key, routes
        self.api, self.stream = api_for(request.path), EventStream(request)
        self.generates = request.method == "POST" and request.path.rstrip("/") == self.api.path
        self.caller: str | None = None  # whose key it showed
        self.usage = Usage()
        self.cleanup = contextlib.AsyncExitStack()  # what a stage holds until the reply has ended

    def note_usage(self, reply: bytes) -> None:
        if counted := PROMPT_TOKENS.search(reply[-2000:]):
            self.usage.prompt_tokens = int(counted[1])

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        """Returns the error as a reply, or writes it as the last event of a stream that has begun."""
        if self.stream.response.prepared:
            await self.stream.write(self.api.error_event(error))
            return self.stream.response
        headers = {503: {"Retry-After": "10"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
        return web.json_response(self.api.error_body(error), status=error.status, headers=headers)


async def screen(context: RequestContext) -> None:
    """Refuses other sites' pages, which can make a browser call loopback under their origin or a name they own."""
    headers, settings = context.request.headers, context.settings
    host, origin = headers.get("Host", "localhost"), headers.get("Origin")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if settings.on_loopback and not is_loopback(name):
        raise ApiError(403, "foreign_host", "This server answers only as localhost. Use that, or set `host`.")
    # Off loopback a page can do nothing without the key, and a reverse proxy may change the host name.
    if origin and origin.partition("://")[2] != host and (settings.on_loopback or not settings.needs_key):
        raise ApiError(403, "foreign_origin", "This server does not answer other sites' web pages.")


async def authenticate(context: RequestContext) -> None:
    """Sets the caller from the key, if the server asks for one."""
    if context.key:
        scheme, _, bearer = context.request.headers.get("Authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", context.request.headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(key.strip().encode(errors="replace"), context.key.encode()) for key in offered):
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. `sparkgap key` prints it.")
        context.caller = "owner"


async def route(context: RequestContext) -> None:
    """Reads the body, chooses the route, and waits until its engine is ready."""
    request = context.request
    if not PASSED_PATHS.fullmatch(request.rel_url.raw_path) or ".." in request.path.split("/"):
        raise ApiError(404, "not_found", "There is no such route. The API is under /v1.")
    context.content = await _read_body(request)
    context.route = context.routes[DEFAULT_ROUTE]
    context.upstream = await context.route.wait_for_upstream(context.settings.hold_s)
    context.body = parse(context.content)
    context.streamed = context.generates and context.body.get("stream") is True


async def _read_body(request: web.Request) -> bytes:
    with contextlib.suppress(web.HTTPRequestEntityTooLarge):
        if (request.content_length or 0) <= BODY_LIMIT:
            return await request.read()
    raise ApiError(413, "request_too_large", f"The request is larger than {BODY_LIMIT // 2**20} MiB.")


async def adapt(context: RequestContext) -> None:
    """Puts in the engine's name for the model, and efforts that it accepts. Any other request keeps its bytes."""
    body, upstream = context.body, context.upstream
    changed = upstream.efforts.adapt(body)
    if upstream.alias and body.get("model") == upstream.alias:
        body["model"], changed = upstream.model, True
    if changed:
        context.content = encode(body)


async def admit(context: RequestContext) -> None:
    """Waits until the prompt fits in memory. From here on, the request is tracked and its stream is kept alive."""
    usage, body, admission = context.usage, context.body, context.route.admission
    await context.cleanup.enter_async_context(context.route.traffic.track(usage))
    if not context.generates:
        return
    usage.prompt_tokens = context.api.estimate_tokens(body)
    if context.streamed:
        event = context.api.keepalive_event(context.upstream.served_name)
        keepalive = asyncio.create_task(context.stream.keep_alive(event, context.settings.keepalive_s))
        context.cleanup.callback(keepalive.cancel)
    else:
        limits = (body.get(field) for field in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        usage.unstreamed_tokens = min([LONGEST_SILENT_REPLY, *(limit for limit in limits if isinstance(limit, int))])
    await admission.settle(usage.prompt_tokens)
    if admission.limit() / 3 < usage.prompt_tokens < admission.limit() * 2:
        usage.prompt_tokens = await context.upstream.count_tokens(context.api.count_path, body) or usage.prompt_tokens
    await context.cleanup.enter_async_context(admission.admit(usage))


async def forward(context: RequestContext) -> web.StreamResponse:
    """Sends the request to the engine, and returns its reply. If the engine refuses an effort, it tries another."""
    request, upstream, headers = context.request, context.upstream, _passed_on(context.request.headers)
    async with upstream.session.request(
        request.method, request.rel_url, data=context.content or None, headers=headers, allow_redirects=False
    ) as reply:
        mislabelled = context.streamed and reply.content_type != "application/json"
        if reply.ok and (reply.content_type == "text/event-stream" or mislabelled):
            return await _relay(context, reply)
        content = await reply.read()
    if not reply.ok and upstream.efforts.learn(context.body, content):
        await adapt(context)
        return await forward(context)
    if context.stream.response.prepared:
        raise ApiError.from_engine(reply.status if not reply.ok else 502, content)
    if reply.ok and context.generates:
        context.route.traffic.note_progress()
        context.note_usage(content)
    body = rewrite_reply(content, upstream.alias) if reply.ok else content
    return web.Response(body=body, status=reply.status, headers=_passed_on(reply.headers))


async def _relay(context: RequestContext, reply: ClientResponse) -> web.StreamResponse:
    stream, alias = context.stream, context.upstream.alias
    await stream.begin(_passed_on(reply.headers))
    pending = tail = b""
    async for data in reply.content.iter_any():
        events, pending = whole_events(pending + data)
        if events:
            await stream.write(rewrite_events(events, alias))
            tail = tail[-1000:] + events
            if tokens := len(context.api.token_sign.findall(events)):
                context.usage.in_prefill = False
                context.route.meter.chunks += tokens
                context.route.traffic.note_progress()
    # Without chunked encoding, a dead engine and a finished one close the connection alike.
    if "Transfer-Encoding" not in reply.headers and not context.api.end_sign.search(tail + pending):
        raise ServerDisconnectedError
    if pending:
        await stream.write(rewrite_events(pending, alias))
    context.note_usage(tail)
    return stream.response


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in WITHHELD}


# A stage raises an ApiError to refuse the request. The last one returns the reply.
Stage = Callable[[RequestContext], Awaitable[web.StreamResponse | None]]
STAGES: list[Stage] = [screen, authenticate, route, adapt, admit, forward]
