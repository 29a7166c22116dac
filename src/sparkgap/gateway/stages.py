"""A request's way to the engine and back: the stages of `STAGES`, at the end of this file, in that order."""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable

from aiohttp import ClientError, web

from sparkgap.gateway.access import authenticate, screen
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.counting import count
from sparkgap.gateway.forward import EffortRefused, forward
from sparkgap.gateway.repairs.stage import repair
from sparkgap.gateway.route import EngineLost
from sparkgap.gateway.routing import by_model
from sparkgap.gateway.tokens import Prompt, count_tokens
from sparkgap.state.keys import ANONYMOUS

LONGEST_SILENT_REPLY = 4096  # tokens
# Not the engine's other routes, which can put it to sleep or load weights.
PASSED_PATHS = re.compile(r"/v1/.*|/tokenize|/detokenize|/version")
# The engine answers these without the model.
LIGHT_PATHS = re.compile(r".*(tokenize|_tokens|/cancel)/?")
DROPPED_TWICE = "The model server stopped twice before it had answered this request, which may be the cause."
STOPPED = "The model server stopped before it had answered. It is being restarted; send the request again."


async def receive(context: RequestContext) -> None:
    """Reads the body, and keeps the connection for this request: from now if it has a key, else once it is sent."""
    request, shared, caller, keep = context.request, context.shared, context.caller, context.cleanup.enter_context
    if not PASSED_PATHS.fullmatch(request.rel_url.raw_path) or ".." in request.path.split("/"):
        raise ApiError(404, "not_found", "There is no such route. The API is under /v1.")
    if caller != ANONYMOUS:
        keep(shared.connections.serving(request, caller))
    sent = keep(contextlib.closing(await shared.bodies.receive(request, caller)))
    if caller == ANONYMOUS:  # All such clients share one quota, which stalled uploads must not fill.
        keep(shared.connections.serving(request, caller))
    context.received = keep(contextlib.closing(await shared.bodies.unpack(request, sent, caller)))


async def serve(context: RequestContext) -> web.StreamResponse:
    """Takes the request through `ATTEMPT`, and once more if the engine drops it before its first token."""
    drops, held_since = 0, time.monotonic()
    while True:
        try:
            return await _attempt(context, held_since)
        except EffortRefused:
            continue
        except (EngineLost, ClientError, TimeoutError) as error:
            if not (transport := context.request.transport) or transport.is_closing():
                raise ConnectionResetError from error  # aiohttp raises the same for a client as for an engine.
            if context.answering:
                raise ApiError(503, "engine_unavailable", STOPPED) from error
        if (drops := drops + bool(context.sent_at)) == 2:
            raise ApiError(503, "engine_unavailable", DROPPED_TWICE)
        if context.sent_at or context.route.upstream is not context.upstream:
            held_since = time.monotonic()
        await context.route.wait_until_judged(context.upstream, held_since + context.hold_s)


async def _attempt(context: RequestContext, held_since: float) -> web.StreamResponse:
    context.begin_attempt()
    async with context.attempt:
        await _hold(context, held_since)
        response = context.stream.response
        async with context.route.traffic.track(context.usage):
            for stage in ATTEMPT:
                response = await stage(context) or response
        # The reply is written while the request has its place, so that unread replies cannot pile up.
        context.stream.stop_keepalives()
        context.answering = True
        await response.prepare(context.request)
        await response.write_eof()
        return response


async def _hold(context: RequestContext, since: float) -> None:
    """Chooses the route, and opens the body once its engine is ready. From here on, a stream is kept alive."""
    shared, context.content = context.shared, context.received
    context.attempt.callback(context.close_body)
    await context.open_body()
    route = context.route = by_model(shared.routes, shared.stopped_models, context.body.get("model"))
    if context.generates and context.body.get("stream") is True and not context.streamed:
        context.streamed = True
        event = context.api.keepalive_event(route.served_name)
        context.cleanup.callback(context.stream.stop_keepalives)
        context.stream.start_keepalives(event, route.admission.settings.keepalive_s)
    while route.upstream is None:
        context.close_body()
        await route.wait_for_upstream(since + context.hold_s - time.monotonic())
        await context.open_body()
    context.upstream = route.upstream


async def adapt(context: RequestContext) -> None:
    """Puts in the engine's name for the model, and efforts that it accepts. Any other request keeps its bytes."""
    body, upstream = context.body, context.upstream
    context.edited |= upstream.efforts.adapt(body)
    if upstream.alias and body.get("model") == upstream.alias:
        body["model"], context.edited = upstream.model, True


async def admit(context: RequestContext) -> None:
    """Closes the body, and waits until it is the caller's turn and the prompt fits in memory."""
    usage, request, admission = context.usage, context.request, context.route.admission
    usage.runs_model = request.method == "POST" and not LIGHT_PATHS.fullmatch(request.path)
    if usage.runs_model:
        _measure(context)
    context.save_body()
    context.close_body()
    usage.body_bytes = context.content.size

    async def count_exactly() -> int:
        async with context.route.counting:
            await context.open_body()
            tokens = await count_tokens(context.upstream, context.api, context.body, 2 * admission.limit())
            context.close_body()
            return tokens

    await admission.settle(usage.prompt_tokens)
    await context.attempt.enter_async_context(admission.admit(usage, count_exactly))


def _measure(context: RequestContext) -> None:
    usage, body = context.usage, context.body
    prompt = Prompt.of(body, context.api)
    usage.prompt_tokens, usage.most_tokens = prompt.estimate, prompt.most
    if context.generates and body.get("stream") is not True:
        limits = (body.get(field) for field in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        usage.unstreamed_tokens = min([LONGEST_SILENT_REPLY, *(limit for limit in limits if isinstance(limit, int))])


# A stage raises an ApiError to refuse the request. The last one returns the reply.
Stage = Callable[[RequestContext], Awaitable[web.StreamResponse | None]]
STAGES: list[Stage] = [screen, authenticate, receive, serve]
# Each attempt starts from the client's own bytes. The key is judged again after each wait, since it can change.
ATTEMPT: list[Stage] = [authenticate, adapt, repair, count, admit, authenticate, forward]
