"""Who may use the gateway."""

import hmac

from aiohttp import web

from sparkgap.gateway.dialect import ApiError
from sparkgap.recipes.common import CommonSettings, is_loopback


def refuse_foreigners(request: web.Request, common: CommonSettings) -> None:
    """A web page can make its visitor's browser call loopback, under its own origin or under a name that it owns."""
    host = request.headers.get("Host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if common.on_loopback and not is_loopback(name):
        raise ApiError(403, "foreign_host", "This server answers only as localhost. Use that, or set `host`.")
    origin = request.headers.get("Origin")
    # Off loopback a page can do nothing without the key, and a reverse proxy may change the host name.
    if origin and origin.partition("://")[2] != host and (common.on_loopback or not common.needs_key):
        raise ApiError(403, "foreign_origin", "This server does not answer other sites' web pages.")


def require_key(request: web.Request, key: str) -> None:
    if not key:
        return
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offered = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    if not any(hmac.compare_digest(each.strip().encode(errors="replace"), key.encode()) for each in offered):
        raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. `sparkgap key` prints it.")
