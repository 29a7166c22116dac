"""The client against stand-in servers that misbehave."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from sparkgap.core.errors import SparkgapError
from sparkgap.measure.client import open_client
from sparkgap.measure.reply import ServerError
from sparkgap.measure.server import connect
from sparkgap.measure.target import Target
from tests.measure.simulation import simulate

KEY = "a-secret-key"


def against(handler, work):
    async def run():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handler)
        async with LoopbackServer(app) as server:
            return await work(Target(str(server.make_url("/v1")), key=KEY))

    return simulate(run())


def complaint(handler, stream=False):
    async def chat(target):
        async with open_client(target) as client:
            await client.chat({"max_tokens": 1, "stream": stream})

    with pytest.raises(ServerError) as error:
        against(handler, chat)
    return str(error.value)


def test_a_key_that_the_server_quotes_back_is_not_shown():
    async def echo(request):
        return web.json_response({"detail": f"bad header {request.headers['Authorization']}"}, status=500)

    assert complaint(echo) == "HTTP 500: bad header Bearer <key>"
    assert KEY not in repr(Target("url", key=KEY))


def test_a_redirect_is_not_followed_with_the_key():
    paths = []

    async def redirect(request):
        paths.append(request.path)
        raise web.HTTPTemporaryRedirect("/elsewhere")

    assert "HTTP 307" in complaint(redirect)
    assert paths == ["/v1/chat/completions"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"<html>", "malformed reply"),
        (b'{"choices": 3}', "choices"),
        (b"{}", "no finish"),
        (b" " * 2**26, "larger than"),
    ],
    ids=["not JSON", "wrong shape", "empty", "huge"],
)
def test_a_reply_that_is_no_completion_is_named_as_such(body, words):
    async def respond(_):
        return web.Response(body=body)

    assert words in complaint(respond)


def test_keep_alives_alone_do_not_hold_a_request_open_for_ever():
    async def idle(request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        while True:
            await stream.write(b': ping\n\ndata: {"choices": [{"delta": {}}]}\n\n')
            await asyncio.sleep(15)

    assert "no answer after" in complaint(idle, stream=True)


@pytest.mark.parametrize(
    ("status", "listed", "words"),
    [(200, [], "lists no model"), (200, [{"id": "a"}, {"id": "b"}], "--model"), (401, [], "refused the key")],
)
def test_first_contact_says_what_to_do(status, listed, words):
    async def models(_):
        return web.json_response({"data": listed}, status=status)

    async def contact(target):
        async with connect(target):
            pass

    with pytest.raises(SparkgapError, match=words):
        against(models, contact)
