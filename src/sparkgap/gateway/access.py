"""The stages that decide who may use the server."""

import asyncio
import contextlib
import hmac
import os
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import HttpVersion10, web

from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.context import RequestContext
from sparkgap.recipes.common import is_loopback
from sparkgap.state import keys

FORWARDING_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP")
RECHECK_S = 0.1
WRONG_KEY = "The API key is missing or wrong. `sparkgap key` prints it."
REMOVED_KEY = "This API key has been removed, or is mistyped. Ask the server's owner for a new one."


async def screen(context: RequestContext) -> None:
    """Refuses other sites' pages, which can make a browser call loopback under their origin or a name they own."""
    if _needs_key(context):
        return  # A page can do nothing without the key, and a proxy may pass on any host name.
    headers = context.request.headers
    host, origin = headers.get("Host", "localhost"), headers.get("Origin")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if context.settings.on_loopback and not is_loopback(name):
        message = "This server answers only as localhost. Use that, or set `api_key=on` if a proxy is in front of it."
        raise ApiError(403, "foreign_host", message)
    if origin and origin.partition("://")[2] != host:
        raise ApiError(403, "foreign_origin", "This server does not answer other sites' web pages.")


async def authenticate(context: RequestContext) -> None:
    """Sets the caller from the key. From its first call on, the request is ended as soon as that key stops working."""
    watched = context.caller is not None
    _judge_if_changed(context)
    if not watched:
        await context.cleanup.enter_async_context(_while_allowed(context))


def _judge_if_changed(context: RequestContext) -> None:
    rules = context.settings, context.key
    if context.judged_by != rules or (context.key_file and not os.path.exists(context.key_file)):
        context.key_file, context.judged_by = _judge(context), rules


def _judge(context: RequestContext) -> Path | None:
    """Sets the caller by the keys and settings of this moment, or refuses. Returns the file of a named key."""
    offered = _offered_keys(context.request)
    named = [key for key in offered if key.startswith(keys.NAMED_PREFIX)]
    try:
        owners = (context.key or (keys.stored_api_key() if offered else "")).encode()
        if owners and any(hmac.compare_digest(key.encode(errors="replace"), owners) for key in offered):
            context.caller = keys.OWNER
            return None
        for key in named:
            if found := _look_up(key, context.shared.named_keys):
                context.caller, path = found
                return path
    except OSError as error:  # Agents give up on a 401, and the key may well be right.
        raise ApiError(503, "keys_unreadable", f"The server cannot read its keys: {error.strerror}.") from error
    if named:
        raise ApiError(401, "invalid_api_key", REMOVED_KEY)
    if _needs_key(context):
        why = "" if context.settings.needs_key else "A request that comes through a proxy needs a key. "
        raise ApiError(401, "invalid_api_key", why + WRONG_KEY)
    context.caller = keys.ANONYMOUS
    return None


def _look_up(key: str, seen: dict[str, tuple[str, Path]]) -> tuple[str, Path] | None:
    """Returns a valid key's name and file. The file is read once, and from then on only has to exist."""
    if key not in seen or not os.path.exists(seen[key][1]):
        seen.pop(key, None)
        if name := keys.name_in(path := keys.named_key_path(key)):
            seen[key] = name, path
    return seen.get(key)


def _offered_keys(request: web.Request) -> list[str]:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offered = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return [key.strip() for key in offered if key.strip()]


def _needs_key(context: RequestContext) -> bool:
    """With `api_key=auto`, only a request that began on this machine needs none."""
    settings, request = context.settings, context.request
    if settings.needs_key or settings.api_key == "off":
        return settings.needs_key
    # A connection can be older than the gateway's move to loopback.
    reached_at = request.get_extra_info("sockname", [settings.host])[0]
    return _is_forwarded(request) or not is_loopback(reached_at)


def _is_forwarded(request: web.Request) -> bool:
    # A bare `proxy_pass` of nginx adds no header, but speaks HTTP/1.0, as no client of these APIs does.
    return request.version == HttpVersion10 or any(header in request.headers for header in FORWARDING_HEADERS)


@contextlib.asynccontextmanager
async def _while_allowed(context: RequestContext) -> AsyncIterator[None]:
    """Ends the block with a 401 once the caller's key is removed, or new settings ask for another."""
    loop = asyncio.get_running_loop()
    refusal: ApiError | None = None
    timer: asyncio.TimerHandle

    def recheck() -> None:
        nonlocal timer, refusal
        timer = loop.call_later(RECHECK_S, recheck)
        try:
            _judge_if_changed(context)
        except ApiError as error:
            refusal = error
            timer.cancel()
            deadline.reschedule(0)

    timer = loop.call_later(RECHECK_S, recheck)
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError as error:
        raise refusal or error from None
    finally:
        timer.cancel()
