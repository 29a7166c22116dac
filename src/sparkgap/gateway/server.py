"""The gateway's web server. It answers a few paths itself, and sends every other request through the stages."""

import contextlib
import errno
from collections import Counter
from functools import partial

from aiohttp import ClientError, web

from sparkgap.core.ports import listen_problem
from sparkgap.gateway.access import authenticate, screen
from sparkgap.gateway.apis.base import ApiError
from sparkgap.gateway.context import RequestContext
from sparkgap.gateway.dashboard import Dashboard
from sparkgap.gateway.recorder import Recorder
from sparkgap.gateway.route import DEFAULT_ROUTE, Route
from sparkgap.gateway.stages import BODY_LIMIT, STAGES, Stage
from sparkgap.recipes.common import CommonSettings
from sparkgap.state.deployment import Deployment
from sparkgap.state.request_log import RequestLog

ENGINE_STOPPED = "The model server stopped before it had answered. It is being restarted; send the request again."


class Gateway:
    def __init__(self, routes: dict[str, Route]) -> None:
        log = RequestLog(Deployment().folder)
        self._routes = routes
        self._status_counts: Counter[int] = Counter()
        self._address: tuple[str, int] | None = None
        self._recorder = Recorder(log, routes[DEFAULT_ROUTE].status)
        dashboard = Dashboard(routes[DEFAULT_ROUTE], log, self._status_counts)
        public = dict.fromkeys(dashboard.page_files, dashboard.page) | {"/health": self._health}
        private = {"/status.json": self._status, "/usage.json": dashboard.usage, "/metrics": dashboard.metrics}
        private["/v1/models{name:(/.*)?}"] = self._models
        app = web.Application(client_max_size=BODY_LIMIT)
        for path, answer in (public | private).items():
            stages: list[Stage] = [screen, answer] if path in public else [screen, authenticate, answer]
            app.router.add_get(path, partial(self._handle, stages))
        app.router.add_route("*", "/{path:(?s:.*)}", partial(self._handle, STAGES))
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def listen(self, settings: CommonSettings, key: str) -> None:
        """Serves with these settings from now on. A port that stays the same is never closed."""
        self._settings, self._key = settings, key
        self._recorder.start()
        if (address := (settings.host, settings.port)) == self._address:
            return
        await (self._runner.sites.pop().stop() if self._address else self._runner.setup())
        self._address = address
        try:
            await web.TCPSite(self._runner, *address, backlog=1024).start()
        except OSError as error:
            raise listen_problem(*address, errno.errorcode.get(error.errno or 0, "")) from error

    async def shut_down(self) -> None:
        await self._runner.cleanup()
        await self._recorder.close()

    async def _handle(self, stages: list[Stage], request: web.Request) -> web.StreamResponse:
        context = RequestContext(request, self._settings, self._key, self._routes)
        response = context.stream.response
        try:
            with contextlib.suppress(ConnectionError):  # The client has left.
                response = await _run(stages, context)
        finally:
            for hook in context.on_end:
                hook()
            self._recorder.note(context)
        if request.path.startswith("/v1/"):
            self._status_counts[response.status] += 1
        return response

    async def _health(self, _: RequestContext) -> web.StreamResponse:
        status = self._routes[DEFAULT_ROUTE].status()
        return web.json_response(status.model_dump(include={"state", "healthy"}), status=200 if status.healthy else 503)

    async def _status(self, _: RequestContext) -> web.StreamResponse:
        status = self._routes[DEFAULT_ROUTE].live_status()
        return web.json_response(status.model_dump(), headers={"Cache-Control": "no-store"})

    async def _models(self, context: RequestContext) -> web.StreamResponse:
        models = (await self._routes[DEFAULT_ROUTE].wait_for_upstream(self._settings.hold_s)).models
        if not (name := context.request.match_info["name"][1:]):
            return web.json_response({"object": "list", "data": models})
        if found := next((model for model in models if model.get("id") == name), None):
            return web.json_response(found)
        raise ApiError(404, "model_not_found", f"This server has only the model {models[0]['id']}.")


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
        error = refusal
    except (ClientError, TimeoutError):
        error = ApiError(503, "engine_unavailable", ENGINE_STOPPED)
    context.status = error.status
    return await context.send_error(error)
