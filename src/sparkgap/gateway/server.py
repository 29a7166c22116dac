"""The gateway's web server. It answers a few paths itself, and sends every other request through the stages."""

import asyncio
import contextlib
import errno
import sys
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from aiohttp import web

from sparkgap.core.ports import listen_problem
from sparkgap.gateway.access import authenticate, screen
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.connections import Connection
from sparkgap.gateway.context import RequestContext, Shared
from sparkgap.gateway.dashboard import Dashboard
from sparkgap.gateway.recorder import Recorder
from sparkgap.gateway.route import Route
from sparkgap.gateway.routing import listed_models, not_found
from sparkgap.gateway.stages import STAGES, Stage
from sparkgap.recipes.common import CommonSettings
from sparkgap.state.deployment import Deployment
from sparkgap.state.keys import OWNER
from sparkgap.state.request_log import RequestLog

BUG = "The gateway failed on this request. Its owner finds the details in supervisor.log."


class Gateway:
    def __init__(self, routes: dict[str, Route], home: Path | None = None) -> None:
        log = RequestLog(home or Deployment().folder)
        self._routes, self._shared = routes, Shared(routes)
        self.stopped_models = self._shared.stopped_models
        self._status_counts: Counter[int] = Counter()
        self._address: tuple[str, int] | None = None
        self._listener: asyncio.Server | None = None
        self._recorder = Recorder(log, routes)
        dashboard = Dashboard(log, self._status_counts)
        public = dict.fromkeys(dashboard.page_files, dashboard.page) | {"/health": self._health}
        private = {"/status.json": self._status, "/usage.json": dashboard.usage, "/metrics": dashboard.metrics}
        private["/v1/models{name:(/.*)?}"] = self._models
        app = web.Application()
        for path, answer in (public | private).items():
            stages: list[Stage] = [screen, answer] if path in public else [screen, authenticate, answer]
            app.router.add_get(path, partial(self._handle, stages))
        app.router.add_route("*", "/{path:(?s:.*)}", partial(self._handle, STAGES))
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)

    async def listen(self, settings: CommonSettings, key: str) -> None:
        """Serves with these settings from now on. If their address cannot be had, it raises and nothing changes."""
        if (address := (settings.host, settings.port)) != self._address:
            await self._move(address)
        self._shared.settings, self._shared.key = settings, key
        self._recorder.start()

    async def _move(self, address: tuple[str, int]) -> None:
        if self._listener:
            self._listener.close()  # first, since the new address may overlap it
        try:
            await self._open(address)
        except OSError as error:
            if self._address:
                await self._open(self._address)
            raise listen_problem(*address, errno.errorcode.get(error.errno or 0, "")) from error
        self._shared.connections.close_all()

    async def _open(self, address: tuple[str, int]) -> None:
        if not self._runner.server:
            await self._runner.setup()
        assert self._runner.server
        self._listener = await self._shared.connections.listen(self._runner.server, *address)
        self._address = address

    async def shut_down(self) -> None:
        if self._listener:
            self._listener.close()
        await self._runner.cleanup()
        await self._recorder.close()

    async def _handle(self, stages: list[Stage], request: web.Request) -> web.StreamResponse:
        context = RequestContext(request, self._shared)
        response = context.stream.response
        try:
            # A ConnectionError means that the client has left.
            with cast(Connection, request.protocol).handling(), contextlib.suppress(ConnectionError):
                response = await _run(stages, context)
        finally:
            for hook in context.on_end:
                hook()
            self._recorder.note(context)
        if request.path.startswith("/v1/"):
            self._status_counts[response.status] += 1
        return response

    async def _health(self, context: RequestContext) -> web.StreamResponse:
        status = context.named_route().status()
        return web.json_response(status.model_dump(include={"state", "healthy"}), status=200 if status.healthy else 503)

    async def _status(self, context: RequestContext) -> web.StreamResponse:
        every = [route.status().summary for route in self._routes.values()]
        status = context.named_route().live_status().model_copy(update={"deployments": every})
        if context.caller != OWNER:  # The page does not show them, and they can hold paths and logins.
            status = status.model_copy(update={"overrides": {}})
        return web.json_response(status.model_dump(), headers={"Cache-Control": "no-store"})

    async def _models(self, context: RequestContext) -> web.StreamResponse:
        # Of several models, one that is starting must not hide the others.
        if not (models := listed_models(self._routes) if len(self._routes) > 1 else []):
            with self._shared.connections.serving(context.request, context.caller):
                models = (await context.route.wait_for_upstream(context.hold_s)).models
        await authenticate(context)
        if not (name := context.request.match_info["name"][1:]):
            return web.json_response({"object": "list", "data": models})
        if found := next((model for model in models if model.get("id") == name), None):
            return web.json_response(found)
        raise not_found(models)


async def _run(stages: list[Stage], context: RequestContext) -> web.StreamResponse:
    """Returns the reply of the last stage, or the error of the first that fails. Sets the context's status."""
    response = context.stream.response
    try:
        async with context.cleanup:
            for stage in stages:
                response = await stage(context) or response
        context.status = response.status
        return response
    except ApiError as refusal:
        error = replace(refusal)  # Its traceback would form a cycle with this frame, and keep the body's copies.
    except ConnectionError:
        raise
    except Exception as bug:  # noqa: BLE001
        # Not its message, which may quote a key or a prompt.
        frames = "".join(traceback.format_tb(bug.__traceback__))
        with contextlib.suppress(OSError):
            print(f"Traceback of a request:\n{frames}{type(bug).__name__}", file=sys.stderr)
        error = ApiError(500, "gateway_error", BUG)
    context.status = error.status
    return await context.send_error(error)
