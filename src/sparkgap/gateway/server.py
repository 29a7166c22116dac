"""The gateway's routes, and the gate that holds requests while no engine is ready."""

import asyncio
import contextlib
import errno
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from sparkgap.core.ports import listen_problem
from sparkgap.gateway import access, metrics
from sparkgap.gateway.admission import Admission
from sparkgap.gateway.dialect import ApiError
from sparkgap.gateway.meter import Meter
from sparkgap.gateway.proxy import Exchange
from sparkgap.gateway.traffic import Traffic
from sparkgap.gateway.upstream import Upstream
from sparkgap.plan.launch import Plan
from sparkgap.state.status import Status

BODY_LIMIT = 128 * 2**20
PAGE = Path(__file__).parent / "page"
PAGE_FILES = {"/": "index.html", "/page.css": "page.css", "/status.js": "status.js", "/chat.js": "chat.js"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# Not the engine's other routes, which can put it to sleep or load weights.
PASSED_ROUTES = ["/v1/{rest:.*}", "/tokenize", "/detokenize", "/version"]


class Gateway:
    def __init__(self, plan: Plan, key: str, describe: Callable[[], Status]) -> None:
        self.traffic = Traffic()
        self._describe = describe
        self._upstream: Upstream | None = None
        self._gate = asyncio.Event()
        self._held = 0
        self._answers: Counter[int] = Counter()
        self._site: web.TCPSite | None = None
        self._address: tuple[str, int] | None = None
        self._runner = web.AppRunner(self._app(), access_log=None, handler_cancellation=True, shutdown_timeout=1)
        self.configure(plan, key)

    def configure(self, plan: Plan, key: str) -> None:
        self._common, self._key = plan.common, key
        self.admission = Admission(plan.common, len(plan.ranks))
        self.meter = Meter()

    async def listen(self) -> None:
        """A port that stays the same is never closed."""
        if (address := (self._common.host, self._common.port)) == self._address:
            return
        await (self._site.stop() if self._site else self._runner.setup())
        self._site, self._address = web.TCPSite(self._runner, *address, backlog=1024), address
        try:
            await self._site.start()
        except OSError as error:
            raise listen_problem(*address, errno.errorcode.get(error.errno or 0, "")) from error

    async def shut_down(self) -> None:
        await self._runner.cleanup()

    def open(self, upstream: Upstream) -> None:
        self._upstream, self.meter = upstream, Meter()
        self.admission.note_new_launch()
        self.traffic.progress()
        self._gate.set()

    def hold(self) -> None:
        """New requests wait; those in flight go on."""
        self._upstream = None
        self._gate.clear()

    def reject_requests(self) -> None:
        """No engine is coming, so nobody should wait for one."""
        self._upstream = None
        self._gate.set()

    def status(self) -> dict[str, Any]:
        rates, limit = self.meter.rates(), self.admission.limit()
        waiting = len(self.admission.waiting) + int(rates.pop("engine_waiting") or 0)
        listed = self._upstream.models[0] if self._upstream else {}
        return self._describe().model_dump() | {
            "rates": rates,
            "requests": {"running": max(0, len(self.traffic.active) - waiting), "waiting": waiting + self._held},
            "context": listed.get("max_model_len"),
            "prompt_limit": int(limit) if math.isfinite(limit) else None,
        }

    def _app(self) -> web.Application:
        @web.middleware
        async def screen(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._screen(request, handler)

        app = web.Application(middlewares=[screen], client_max_size=BODY_LIMIT)
        app.add_routes([web.get(path, self._page) for path in PAGE_FILES])
        app.add_routes([web.get("/health", self._health), web.get("/status.json", self._status)])
        app.add_routes([web.get("/metrics", self._metrics), web.get("/v1/models{name:(/.*)?}", self._models)])
        app.add_routes([web.route("*", path, self._proxy) for path in PASSED_ROUTES])
        return app

    async def _screen(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.refuse_foreigners(request, self._common)
            if request.path not in PAGE_FILES and request.path != "/health":
                access.require_key(request, self._key)
            if request.match_info.http_exception or ".." in request.path.split("/"):
                raise ApiError(404, "not_found", "There is no such route. The API is under /v1.")
            response = await handler(request)
        except ApiError as error:
            response = error.response(request.path)
        if request.path.startswith("/v1/"):
            self._answers[response.status] += 1
        return response

    async def _ready_upstream(self) -> Upstream:
        if not self._gate.is_set():
            self._held += 1
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._gate.wait(), self._common.hold_s)
            finally:
                self._held -= 1
        if self._upstream is None:
            message = f"The model server is not ready: its state is {self._describe().state}."
            raise ApiError(503, "not_ready", message)
        return self._upstream

    async def _proxy(self, request: web.Request) -> web.StreamResponse:
        too_large = ApiError(413, "request_too_large", f"The request is larger than {BODY_LIMIT // 2**20} MiB.")
        if (request.content_length or 0) > BODY_LIMIT:
            raise too_large
        try:
            content = await request.read()
        except web.HTTPRequestEntityTooLarge as error:
            raise too_large from error
        return await Exchange(request, content, await self._ready_upstream(), self.traffic).run(self.admission)

    async def _models(self, request: web.Request) -> web.Response:
        models = (await self._ready_upstream()).models
        if not (name := request.match_info["name"][1:]):
            return web.json_response({"object": "list", "data": models})
        if found := next((model for model in models if model.get("id") == name), None):
            return web.json_response(found)
        raise ApiError(404, "model_not_found", f"This server has only the model {models[0]['id']}.")

    async def _health(self, _: web.Request) -> web.Response:
        status = self._describe()
        summary = {"state": status.state, "healthy": status.healthy}
        return web.json_response(summary, status=200 if status.healthy else 503)

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(self.status(), headers={"Cache-Control": "no-store"})

    async def _metrics(self, _: web.Request) -> web.Response:
        of_engine = await self._upstream.metrics() if self._upstream else ""
        text = metrics.render(self.status(), self._answers) + (of_engine or "").encode()
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _page(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(PAGE / PAGE_FILES[request.path], headers=PAGE_HEADERS)
