"""A request's way to the engine and back: the stages of `STAGES`, at the end of this file, in that order."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from sparkgap.gateway.access import authenticate, screen
from sparkgap.gateway.apis.base import ApiError, parse
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.counting import count
from sparkgap.gateway.forward import forward
from sparkgap.gateway.route import DEFAULT_ROUTE

BODY_LIMIT = 128 * 2**20
LONGEST_SILENT_REPLY = 4096  # tokens
# Not the engine's other routes, which can put it to sleep or load weights.
PASSED_PATHS = re.compile(r"/v1/.*|/tokenize|/detokenize|/version")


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
    context.edited |= upstream.efforts.adapt(body)
    if upstream.alias and body.get("model") == upstream.alias:
        body["model"], context.edited = upstream.model, True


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


# A stage raises an ApiError to refuse the request. The last one returns the reply.
Stage = Callable[[RequestContext], Awaitable[web.StreamResponse | None]]
STAGES: list[Stage] = [screen, authenticate, route, adapt, count, admit, forward]
