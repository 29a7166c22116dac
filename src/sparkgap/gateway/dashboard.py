"""The status page, and the routes that report on the server. Only the owner's key sees what others have used."""

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from aiohttp import web
from prometheus_client import generate_latest

from sparkgap.core.errors import SparkgapError
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.metrics import Metrics
from sparkgap.state.keys import ANONYMOUS, OWNER
from sparkgap.state.request_log import DAY_S, PERIOD_S, KeyUse, RequestLog

PAGE = Path(__file__).parent / "page"
CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
UNCACHED = {"Cache-Control": "no-store"}


class Dashboard:
    def __init__(self, log: RequestLog, status_counts: Counter[int]) -> None:
        self._log, self._status_counts = log, status_counts
        # Read now, since an upgrade may change or remove the files under a running server.
        self.page_files = {
            f"/{path.relative_to(PAGE)}".removesuffix("index.html"): (path.read_bytes(), CONTENT_TYPES[path.suffix])
            for path in PAGE.rglob("*")
            if path.suffix in CONTENT_TYPES
        }

    async def page(self, context: RequestContext) -> web.StreamResponse:
        content, content_type = self.page_files[context.request.path]
        return web.Response(body=content, content_type=content_type, charset="utf-8", headers=PAGE_HEADERS)

    async def usage(self, context: RequestContext) -> web.StreamResponse:
        deployment, key = context.named_route().name, None if context.caller == OWNER else context.caller
        try:
            uses = await asyncio.to_thread(self._uses_seen_by, context.caller)
            day = await asyncio.to_thread(self._log.day, deployment, key)
        except SparkgapError as error:
            message = "The request log cannot be read. `sparkgap requests` says why."
            raise ApiError(503, "log_unreadable", message) from error
        plots = asdict(day) | {"period_s": PERIOD_S, "from": int(time.time()) - DAY_S, "to": int(time.time())}
        answer = {"caller": context.caller, "keys": [asdict(use) for use in uses], "day": plots}
        return web.json_response(answer, headers=UNCACHED)

    async def metrics(self, context: RequestContext) -> web.StreamResponse:
        """A named key gets none of the whole server's counters: less its own, they would be the others' use."""
        uses: list[KeyUse] = []
        with contextlib.suppress(SparkgapError):
            uses = await asyncio.to_thread(self._uses_seen_by, context.caller)
        route = context.named_route()
        whole, upstream = context.caller in (OWNER, ANONYMOUS), route.upstream
        of_engine = await upstream.metrics() if upstream and whole else ""
        ours = Metrics(route.live_status(), self._status_counts if whole else Counter(), uses)
        text = generate_latest(ours) + (of_engine or "").encode()
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    def _uses_seen_by(self, caller: str | None) -> list[KeyUse]:
        return [use for use in self._log.use_of_keys() if caller in (OWNER, use.name)]
