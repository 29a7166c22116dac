"""The last stage: sends a request to the engine, and passes its reply back through the filters."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

from aiohttp import ClientConnectorError, ClientResponse, web

from sparkgap.gateway.apis.base import ApiError, parse
from sparkgap.gateway.bodies import PIECE
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.rewrite import rewrite_events, rewrite_reply
from sparkgap.gateway.route import EngineLost
from sparkgap.gateway.stream import whole_events

# The headers of one hop, those that a rewritten body outdates, and the client's secrets.
WITHHELD = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host", "date"}
WITHHELD |= {"server", "content-length", "content-encoding", "accept-encoding", "access-control-allow-origin"}
WITHHELD |= {"authorization", "proxy-authorization", "x-api-key", "api-key", "cookie"}
PROMPT_TOKENS = re.compile(rb'"prompt_tokens": ?(\d+)|"input_tokens": ?(\d+), ?"input_tokens_details"')
ERROR_SIGN = re.compile(rb'"error": ?[{"]|"type": ?"error"')
# No API opens a reply with more events than this, so later ones are tokens, even if they have no text.
MOST_OPENING_EVENTS = 6


class EffortRefused(Exception):
    """The engine refused a reasoning effort, and the next attempt will use another."""


async def forward(context: RequestContext) -> web.StreamResponse:
    """Sends the request to the engine, and returns its reply."""
    async with await _send(context) as reply:
        mislabelled = (context.streamed or context.assemble) and reply.content_type != "application/json"
        if reply.ok and (reply.content_type == "text/event-stream" or mislabelled):
            return await _relay(context, reply)
        content = await reply.read()
    if not reply.ok:
        await _note_refusal(context, reply.status, content)
    if context.stream.response.prepared:
        raise ApiError.from_engine(reply.status if not reply.ok else 502, content)
    if reply.ok:
        if context.usage.runs_model:
            context.route.traffic.note_progress()
        _note_usage(context, content)
        for each in reversed(context.filters):
            content = each.whole(content)
        content = rewrite_reply(content, context.upstream.alias)
    return web.Response(body=content, status=reply.status, headers=_passed_on(reply.headers))


async def _send(context: RequestContext) -> ClientResponse:
    request, content, upstream = context.request, context.content, context.upstream
    if context.route.upstream is not upstream:
        raise EngineLost  # A restart began while the request waited for its turn.
    headers, data = _passed_on(request.headers), content.pieces() if content.size > PIECE else content.read() or None
    if content.size:
        headers["Content-Length"] = str(content.size)
    context.sent_at, context.usage.in_prefill = time.monotonic(), True
    try:
        return await upstream.session.request(
            request.method, request.rel_url, data=data, headers=headers, allow_redirects=False
        )
    except ClientConnectorError:
        context.sent_at = None
        raise


async def _note_refusal(context: RequestContext, status: int, content: bytes) -> None:
    if status >= 500:
        await _note_failure(context, content)
    elif b"effort" in content.lower():
        await context.open_body()
        learned = context.upstream.efforts.learn(context.body, content)
        context.close_body()
        if learned:
            raise EffortRefused
    for each in reversed(context.filters):
        each.refusal(status, content)
    # An engine's web framework words errors in its own way, of which OpenAI's client shows nothing but the status.
    match parse(content):
        case {"detail": "Not Found"} if status == 404:
            raise ApiError(404, "not_found", f"This model's engine does not serve {context.request.path[:200]}.")
        case {"detail": str(), **rest} if not rest:
            raise ApiError.from_engine(status, content)


async def _note_failure(context: RequestContext, error: bytes) -> None:
    """Raises if the error is a dying engine's last word: vLLM's web server outlives its core, to send those."""
    route, upstream = context.route, context.upstream
    route.on_engine_error(error, context.content.read())
    if not context.answering and not (await upstream.is_alive() and route.upstream is upstream):
        raise EngineLost


async def _relay(context: RequestContext, reply: ClientResponse) -> web.StreamResponse:
    stream, alias = context.stream, context.upstream.alias
    async with contextlib.aclosing(_events(context, reply)) as of_engine:
        if context.assemble:
            content = context.assemble(b"".join([events async for events in _filtered(context, of_engine)]))
            return web.Response(body=rewrite_reply(content, alias), content_type="application/json")
        async for events in _filtered(context, of_engine):
            if events:
                if not context.answering:
                    context.answering = True
                    await stream.begin(_passed_on(reply.headers))
                await stream.write(rewrite_events(events, alias))
    return stream.response


async def _filtered(context: RequestContext, of_engine: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields the engine's events as the filters leave them, and at last what the filters held back."""
    async for events in of_engine:
        for each in reversed(context.filters):
            events = events and each.events(events)
        yield events
    events = b""
    for each in reversed(context.filters):
        events = (events and each.events(events)) + each.end()
    yield events


async def _events(context: RequestContext, reply: ClientResponse) -> AsyncGenerator[bytes]:
    """Yields the engine's whole events. The opening ones wait for the first token: till then it can be asked again."""
    pending = tail = opening = b""
    opened = False
    async for data in reply.content.iter_any():
        events, pending = whole_events(pending + data)
        if not events:
            continue
        tail = tail[-1000:] + events
        if failed := b'"error"' in events and bool(ERROR_SIGN.search(events)):
            await _note_failure(context, events)
        has_tokens = _note_tokens(context, events)
        if not opened:
            events = opening = opening + events
            opened = has_tokens or failed or opening.count(b"data:") - opening.count(b'"ping"') > MOST_OPENING_EVENTS
        if opened:
            yield events
    # Without chunked encoding, a dead engine and a finished one close the connection alike.
    if "Transfer-Encoding" not in reply.headers and not context.api.end_sign.search(tail + pending):
        raise EngineLost
    if rest := pending if opened else opening + pending:
        yield rest
    _note_usage(context, tail)


def _note_tokens(context: RequestContext, events: bytes) -> bool:
    if tokens := len(context.api.token_sign.findall(events)):
        context.usage.in_prefill = False
        context.first_token_s = context.first_token_s or time.monotonic() - context.began
        context.route.meter.chunks += tokens
        context.route.traffic.note_progress()
    return tokens > 0


def _note_usage(context: RequestContext, reply: bytes) -> None:
    if context.generates and (counted := PROMPT_TOKENS.search(reply[-2000:])):
        context.usage.set_count(int(counted[1] or counted[2]))


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in WITHHELD}
