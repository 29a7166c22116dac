"""The last stage: sends a request to the engine, and passes its reply back through the filters."""

import re
import time
from collections.abc import AsyncIterator, Mapping

from aiohttp import ClientResponse, ServerDisconnectedError, web

from sparkgap.gateway.apis.base import ApiError, encode
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.rewrite import rewrite_events, rewrite_reply
from sparkgap.gateway.stream import whole_events

# The headers of one hop, those that a rewritten body outdates, and the client's secrets.
WITHHELD = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "date"}
WITHHELD |= {"server", "content-length", "content-encoding", "accept-encoding", "access-control-allow-origin"}
WITHHELD |= {"authorization", "proxy-authorization", "x-api-key", "cookie"}
PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)')


async def forward(context: RequestContext) -> web.StreamResponse:
    """Sends the request to the engine, and returns its reply. If the engine refuses an effort, it tries another."""
    if context.edited:
        context.content, context.edited = encode(context.body), False
    request, upstream, headers = context.request, context.upstream, _passed_on(context.request.headers)
    async with upstream.session.request(
        request.method, request.rel_url, data=context.content or None, headers=headers, allow_redirects=False
    ) as reply:
        mislabelled = (context.streamed or context.assemble) and reply.content_type != "application/json"
        if reply.ok and (reply.content_type == "text/event-stream" or mislabelled):
            return await _relay(context, reply)
        content = await reply.read()
    if not reply.ok and upstream.efforts.learn(context.body, content):
        context.edited = upstream.efforts.adapt(context.body)
        return await forward(context)
    if context.stream.response.prepared:
        raise ApiError.from_engine(reply.status if not reply.ok else 502, content)
    if reply.ok and context.generates:
        context.route.traffic.note_progress()
        _note_usage(context, content)
    if reply.ok:
        for each in reversed(context.filters):
            content = each.whole(content)
        content = rewrite_reply(content, upstream.alias)
    return web.Response(body=content, status=reply.status, headers=_passed_on(reply.headers))


async def _relay(context: RequestContext, reply: ClientResponse) -> web.StreamResponse:
    stream, alias = context.stream, context.upstream.alias
    if context.assemble:
        content = context.assemble(b"".join([events async for events in _filtered(context, reply)]))
        return web.Response(body=rewrite_reply(content, alias), content_type="application/json")
    await stream.begin(_passed_on(reply.headers))
    async for events in _filtered(context, reply):
        if events:
            await stream.write(rewrite_events(events, alias))
    return stream.response


async def _filtered(context: RequestContext, reply: ClientResponse) -> AsyncIterator[bytes]:
    """Yields the engine's events as the filters leave them, and at last what the filters held back."""
    async for events in _events(context, reply):
        for each in reversed(context.filters):
            events = events and each.events(events)
        yield events
    events = b""
    for each in reversed(context.filters):
        events = (events and each.events(events)) + each.end()
    yield events


async def _events(context: RequestContext, reply: ClientResponse) -> AsyncIterator[bytes]:
    """Yields the engine's whole events, and notes its progress."""
    pending = tail = b""
    async for data in reply.content.iter_any():
        events, pending = whole_events(pending + data)
        if events:
            tail = tail[-1000:] + events
            if tokens := len(context.api.token_sign.findall(events)):
                context.usage.in_prefill = False
                context.first_token_s = context.first_token_s or time.monotonic() - context.began
                context.route.meter.chunks += tokens
                context.route.traffic.note_progress()
            yield events
    # Without chunked encoding, a dead engine and a finished one close the connection alike.
    if "Transfer-Encoding" not in reply.headers and not context.api.end_sign.search(tail + pending):
        raise ServerDisconnectedError
    if pending:
        yield pending
    _note_usage(context, tail)


def _note_usage(context: RequestContext, reply: bytes) -> None:
    if counted := PROMPT_TOKENS.search(reply[-2000:]):
        context.usage.prompt_tokens = int(counted[1])


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in WITHHELD}
