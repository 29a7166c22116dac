"""A real gateway in the test's own process, before a STAND-IN engine whose every answer the test decides."""

import asyncio
import contextlib
import functools
import json

import aiohttp
from aiohttp import web

from sparkgap.gateway.admission import Admission
from sparkgap.gateway.route import DEFAULT_ROUTE, Route
from sparkgap.gateway.server import Gateway
from sparkgap.gateway.upstream import Upstream
from sparkgap.recipes.common import CommonSettings
from sparkgap.state.records import State
from sparkgap.state.status import stored_status
from tests.bed.head import free_port

CHAT = "/v1/chat/completions"
ROLE, WORD, DONE = (
    b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\n',
    b'data: {"choices":[{"delta":{"content":"word"}}]}\n\n',
    b"data: [DONE]\n\n",
)


def chat(text="hi", **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **more}


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def streaming(request, *events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in events:
        await response.write(event)
    return response


async def answer(request, body):
    if body.get("stream"):
        return await streaming(request, ROLE, WORD, DONE)
    return web.json_response({"choices": [{"message": {"content": "word"}}]})


class Rig:
    def __init__(self, settings):
        self.settings = CommonSettings(port=free_port(), **settings)
        self.route = Route(DEFAULT_ROUTE, Admission(self.settings, 1), lambda: stored_status(State(), None))
        self.gateway = Gateway({DEFAULT_ROUTE: self.route})
        self.answer, self.healthy, self.seen = answer, True, []
        self.stack = contextlib.AsyncExitStack()

    async def open(self):
        runner = web.ServerRunner(web.Server(self._engine, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.engine_url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self.start_engine()
        await self.gateway.listen(self.settings, "")
        self.stack.push_async_callback(self.gateway.shut_down)
        client = aiohttp.ClientSession(
            f"http://127.0.0.1:{self.settings.port}", connector=aiohttp.TCPConnector(limit=0)
        )
        self.client = await self.stack.enter_async_context(client)

    def start_engine(self):
        upstream, self.healthy = Upstream(self.engine_url, "m", "", "m", ()), True
        self.stack.push_async_callback(upstream.session.close)
        self.route.release(upstream)

    def stop_engine(self):
        self.route.hold()
        self.route.traffic.abort_all()

    async def _engine(self, request):
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        self.seen.append(raw := await request.content.read())
        return await self.answer(request, json.loads(raw))

    async def post(self, body, path=CHAT, **headers):
        """Returns the status and the text of the whole reply."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        async with self.client.post(path, data=data, headers=headers) as reply:
            return reply.status, await reply.text()

    def send(self, *args, **headers):
        return asyncio.create_task(self.post(*args, **headers))

    async def connect(self, first_bytes=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.settings.port)
        self.stack.callback(lambda: writer.transport.abort())  # A writer that nobody keeps closes itself.
        writer.write(first_bytes)
        return reader, writer


def head_of(length, *headers):
    return "\r\n".join(
        [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *headers, "\r\n"]
    ).encode()


def with_rig(**settings):
    """Runs an async test, which gets a Rig as its `rig`, with these settings."""

    def decorate(test):
        async def run(rig, **fixtures):
            made = rig(settings)
            async with made.stack, asyncio.timeout(60):
                await made.open()
                await test(made, **fixtures)

        return functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))

    return decorate
