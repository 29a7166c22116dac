"""The stages that decide who may use the server."""

import hmac

from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.context import RequestContext
from sparkgap.recipes.common import is_loopback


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
